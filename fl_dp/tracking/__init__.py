"""Stored runs. This is the only package that knows MLflow."""
