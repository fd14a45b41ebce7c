"""The two papers: their figures, and a verdict on each of their claims."""
