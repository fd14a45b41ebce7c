"""Every number from private rows is a query's answer, which a gate clips, sums and noises."""
