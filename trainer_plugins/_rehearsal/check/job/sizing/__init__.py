"""Measures the job's memory in the run of `check --gpu` that has its real sizes."""
