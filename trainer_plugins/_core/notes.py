"""Tells the user where a run departs from the script as written.

`note` is for what the user can act on. `detail` is for the rest, which `check` shows only with -v.
"""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from .patching import Patches
from .ranks import rank


class Note(NamedTuple):
    """`stand_in` names the library or feature that something else has stood in for."""

    message: str
    is_a_detail: bool = False
    stand_in: str | None = None
    missing: str | None = None  # the package to install for it, if this machine lacks that
    departure: str | None = None  # completes "we had ...", if a later error may come from it
    time: float = 0


def tell(text: str) -> None:
    """Prints one of our own lines on standard error, apart from the job's results."""
    print(f"trainer-plugins: {text}", file=sys.stderr, flush=True)


def _print(note: Note) -> None:
    if rank() == 0:  # once for all ranks
        tell(f"note: {note.message}")


_said: set[str] | None = None
_say: Callable[[Note], None] = _print


def note(message: str, *, departure: str | None = None) -> None:
    _say_once(Note(message, departure=departure, time=time.time()))


def detail(message: str, *, stand_in: str | None = None, missing: str | None = None) -> None:
    _say_once(Note(message, True, stand_in, missing, time=time.time()))


def _say_once(note: Note) -> None:
    if _said is not None:
        if note.message in _said:
            return
        _said.add(note.message)
    _say(note)


def say_each_note_once(patches: Patches, say: Callable[[Note], None] | None = None) -> None:
    """Drop repeated notes until `patches` is undone. `say` gets the others, in place of stderr."""
    if _said is None:
        patches.set(sys.modules[__name__], "_said", set())
    if say is not None:
        patches.set(sys.modules[__name__], "_say", say)
