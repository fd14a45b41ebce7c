"""Datasets, their encoding, and their partition over clients."""
