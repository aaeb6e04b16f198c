"""Implements a torch device in Python: its memory, kernels, runtime and collectives."""
