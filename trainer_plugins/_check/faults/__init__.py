"""Makes findings of the faults that no repair reaches."""
