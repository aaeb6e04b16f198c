"""Compares a parallel run with a single process, for `align`."""
