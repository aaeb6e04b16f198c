"""The run of `check --gpu` that has the job's real sizes, and what is made of its memory."""
