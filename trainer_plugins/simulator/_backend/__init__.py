"""A torch device written in Python: memory, kernels, runtime and collectives."""
