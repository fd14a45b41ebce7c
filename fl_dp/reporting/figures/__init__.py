"""Figures, drawn with Matplotlib at the width of an article."""
