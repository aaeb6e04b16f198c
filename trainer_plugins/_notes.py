import functools
import os
import sys


@functools.cache
def note(message: str) -> None:
    """Say, once for all ranks, where a run departs from the script as written."""
    if os.environ.get("RANK", "0") == "0":
        print(f"trainer-plugins: note: {message}", file=sys.stderr, flush=True)
