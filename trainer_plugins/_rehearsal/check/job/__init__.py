"""Runs inside each of the job's processes under `check`. `process.py` starts it all.

`trainers.py` and `loops.py` cut the job short. `rows/` then gives it its unusual batches, and
`later/` takes it to its later steps. Each such change is recorded in `departures.py`, so that
`endings.py` can say what an error may be due to.
"""
