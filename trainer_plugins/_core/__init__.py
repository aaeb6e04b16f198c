"""Holds what every other package may use: options, patching, findings and ranks."""
