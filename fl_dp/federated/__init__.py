"""The round loop, and the interfaces that methods fill in."""
