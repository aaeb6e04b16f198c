"""Diverts Python's own writes, where the kernel gives no throw-away view of the files."""
