"""Hydra's composition of the YAML files, and the dataclasses that their values make."""
