"""The datasets, one to a module."""
