"""Notes say where a run departs from the script as written."""

import sys

from .patching import Patches
from .ranks import rank

_said: set[str] | None = None


def note(message: str) -> None:
    if _said is not None:
        if message in _said:
            return
        _said.add(message)
    if rank() == 0:  # once for all ranks
        print(f"trainer-plugins: note: {message}", file=sys.stderr, flush=True)


def say_each_note_once(patches: Patches) -> None:
    """Drop repeated notes until `patches` is undone, so that the next run says them again."""
    if _said is None:
        patches.set(sys.modules[__name__], "_said", set())
