"""What a release of private rows costs, and the least noise that keeps it within a budget."""
