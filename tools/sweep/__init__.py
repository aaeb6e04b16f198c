"""Puts PyTorch's own operator samples to a device, and compares the answers with CUDA's."""
