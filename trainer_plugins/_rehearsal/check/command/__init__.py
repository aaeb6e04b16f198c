"""The side of `check` that runs in the command: it starts the runs, decides and fixes."""
