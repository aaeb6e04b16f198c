"""Holds all that only `check` and `align` need to run a job briefly and to judge it.

`launch/` starts the job's processes inside `sandbox/`, and `cut/` stops their trainers early. The
command and the job talk through the files of a `RunFolder`.
"""
