"""Holds the plugin, which places batches and repairs device mismatches in a real run.

`callback.py` and `collator.py` are what users hold. They turn on `trainers/`, which wraps a
trainer's methods. Those place each batch with `batch/`, and run under the watch of `repair/`.
"""
