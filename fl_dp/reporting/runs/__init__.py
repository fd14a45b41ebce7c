"""Stored runs: read from the store, grouped by setting, and ranked."""
