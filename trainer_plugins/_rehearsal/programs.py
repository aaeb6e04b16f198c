"""Puts programs of ours on a job's PATH."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable

from .folder import RunFolder


def add_programs(folder: RunFolder, names: Iterable[str], module: str) -> None:
    """Each of `names` then runs `python -m module FOLDER NAME ARGUMENTS`."""
    script = folder.programs / f".{module}"
    command = shlex.join([sys.executable, "-m", module, str(folder.path)])
    script.write_text(f'#!/bin/sh\nexec {command} "${{0##*/}}" "$@"\n')
    script.chmod(0o755)
    for program in (folder.programs / name for name in names):
        program.unlink(missing_ok=True)
        program.symlink_to(script.name)


def run_the_real_one(folder: RunFolder, words: list[str]) -> str:
    """Becomes the program that a stand-in hides. Returns only to say why it could not."""
    path = os.environ["PATH"].replace(str(folder.programs), os.devnull)
    try:
        os.execv(shutil.which(words[0], path=path) or words[0], words)
    except OSError as error:
        return f"{words[0]}: {error.strerror}"
