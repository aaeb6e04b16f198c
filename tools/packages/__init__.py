"""Holds the stand-ins against the packages that they replace."""
