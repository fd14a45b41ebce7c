"""The hooks of release b20e0ed, and the adapter that runs them. Nothing built in uses either."""
