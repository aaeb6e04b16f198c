"""The part of `check` that runs inside each of the job's processes. `process.py` starts it all."""
