"""Holds what the plugin knows of transformers, TRL and accelerate while a trainer runs."""
