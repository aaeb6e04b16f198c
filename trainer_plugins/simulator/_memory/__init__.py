"""Counts the memory that CUDA would hold, and runs large tensors without their values."""
