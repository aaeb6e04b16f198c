"""Notes say where a run departs from the script as written."""

import contextlib
import hashlib
import json
import shutil
import sys
import time
from pathlib import Path
from typing import NamedTuple

from .patching import Patches
from .ranks import rank

_said: set[str] | None = None
_directory: Path | None = None


class Note(NamedTuple):
    """`stand_in` names the library or feature that something else has stood in for."""

    time: float
    message: str
    stand_in: str | None


def note(message: str, *, stand_in: str | None = None) -> None:
    if _said is not None:
        if message in _said:
            return
        _said.add(message)
    is_first = rank() == 0  # once for all ranks
    if _directory is not None:
        is_first = _store(_directory, Note(time.time(), message, stand_in))
    if is_first:
        print(f"trainer-plugins: note: {message}", file=sys.stderr, flush=True)


def _store(directory: Path, note: Note) -> bool:
    name = hashlib.sha256(ascii(note.message).encode()).hexdigest()
    with contextlib.suppress(FileExistsError), open(directory / f"note.{name}", "x") as file:
        json.dump(note, file)
        return True
    return False


def say_each_note_once(patches: Patches, directory: Path | None = None) -> None:
    """Drop repeated notes until `patches` is undone: with `directory`, across processes."""
    if _said is None:
        patches.set(sys.modules[__name__], "_said", set())
    if directory is not None:
        patches.set(sys.modules[__name__], "_directory", directory)


def say_no_more(earlier: Path, directory: Path) -> None:
    """Let the run in `directory` take over the notes of the one in `earlier`."""
    for path in earlier.glob("note.*"):
        shutil.copy(path, directory)


def stored_notes(directory: Path) -> list[Note]:
    texts = (path.read_bytes() for path in directory.glob("note.*"))
    return sorted(Note(*json.loads(text)) for text in texts if text)
