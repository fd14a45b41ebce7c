"""The one road from private rows to a number: a query, which a gate clips, sums and noises."""
