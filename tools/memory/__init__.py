"""Holds `check --gpu` against the peaks that CUDA's own allocator has recorded."""
