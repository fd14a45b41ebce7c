"""The ways to make training private, one to a module."""
