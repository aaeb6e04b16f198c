"""Runs a job on the simulator and collects its faults, for `check`.

`command/` runs in the user's own process and decides. `job/` runs inside each of the job's
processes and only reports. `messages.py` lists all that passes between the two.
"""
