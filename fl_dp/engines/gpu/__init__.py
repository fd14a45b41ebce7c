"""The `lanes` engine on a GPU: a Triton kernel that takes a whole round in one launch."""
