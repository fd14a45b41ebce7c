"""Utility and fairness, computed from counts of predictions."""
