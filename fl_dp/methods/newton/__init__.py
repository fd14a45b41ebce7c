"""`algorithm=newton`: a regression from a few noisy sums, with intervals for its effects."""
