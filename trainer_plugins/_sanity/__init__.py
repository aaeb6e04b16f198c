"""Holds `SanityCheckCallback`, and the rules of learning that it shares with `check`."""
