"""Tests of whether a run learns, for both `check` and `SanityCheckCallback`. One file a subject."""
