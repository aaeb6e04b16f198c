"""Places the tensors of a batch, and keeps chosen keys on the host."""
