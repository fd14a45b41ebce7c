"""From columns of cells to a model's inputs."""
