"""The table and the curves that describe a cohort, from noisy counts."""
