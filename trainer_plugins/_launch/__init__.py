"""Starts a user's job, cuts it short and watches its processes."""
