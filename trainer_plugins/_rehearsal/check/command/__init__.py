"""Runs in the command's own process: it starts the runs, decides and fixes."""
