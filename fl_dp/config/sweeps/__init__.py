"""From axes to a whole sweep: its grid, methods, baselines and tuning trials."""
