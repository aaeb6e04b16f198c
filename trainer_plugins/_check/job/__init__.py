"""The side of `check` that runs inside each Python process of the job."""
