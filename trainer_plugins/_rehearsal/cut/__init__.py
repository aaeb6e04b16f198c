"""Cuts a trainer to a few steps, for `check` and `align`."""
