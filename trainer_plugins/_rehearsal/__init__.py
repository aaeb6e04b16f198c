"""All that only `check` and `align` need to run a job briefly, contained, and to judge it."""
