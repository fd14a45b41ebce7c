"""Empirical checks of what a run leaks. Their results are outside the guarantee."""
