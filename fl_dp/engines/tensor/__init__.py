"""The `tensor` engine: batched PyTorch operations over many lanes at once, on any device."""
