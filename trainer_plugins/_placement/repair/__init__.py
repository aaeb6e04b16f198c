"""Repairs operations, collectives and modules. It knows of no trainer.

`watching/mode.py` sees each torch call, and hands one with mixed devices to the `Repairer`. That
asks `operations.py` or `collectives.py` for a `Plan`, has `explain.py` word the finding, and runs
the call on the moved operands.
"""
