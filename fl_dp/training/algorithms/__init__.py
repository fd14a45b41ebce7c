"""How clients train around the global model, and how much each one counts."""
