"""Training across machines: a coordinator, and sites that each keep their own file."""
