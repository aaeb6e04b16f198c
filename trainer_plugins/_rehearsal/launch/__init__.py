"""Starts a job from its command line, limits its memory, and says how its processes ended."""
