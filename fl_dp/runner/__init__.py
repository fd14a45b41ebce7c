"""Runs a sweep: packing, launching and checkpoints."""
