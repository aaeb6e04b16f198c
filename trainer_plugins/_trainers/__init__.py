"""All knowledge of the internals of transformers, TRL and accelerate."""
