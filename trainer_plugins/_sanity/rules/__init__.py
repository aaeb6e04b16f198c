"""Tests whether a run learns, for both `check` and `SanityCheckCallback`.

Each `Rule` has a file of its own. A `Monitor` tells all rules what the run does in its first steps,
and then has them judge.
"""
