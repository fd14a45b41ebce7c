"""Runs a sweep: packing, launching, checkpoints and tracking."""
