"""Goes through a job's data without its model, and has the job run the batches that stand out.

`reader.py` makes a `Pass` for each loader's iterator. Once that is cut, `sources.py` reads the rest
of the epoch, `traits.py` measures each batch, and `survey.py` keeps the extremes. If one of those
fails, `blame.py` names the row. `lockstep.py` settles which of them each of several ranks runs.
"""
