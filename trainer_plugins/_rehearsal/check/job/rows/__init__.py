"""Goes through a job's data without its model, and has the job run the batches that stand out."""
