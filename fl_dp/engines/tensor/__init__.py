"""The `lanes` engine on a GPU: batched tensor operations over hundreds of lanes at once."""
