"""Engines run local SGD. Given the same lanes, all give the same weights, up to rounding."""
