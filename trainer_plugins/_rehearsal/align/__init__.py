"""The engine of `align`: compares a parallel run with a single process."""
