"""Runs a notebook's shell lines that only touch files, where the guard discards what they do."""

import itertools
import os
import re
import shlex
import subprocess
from pathlib import Path

from trainer_plugins._core.ranks import MARK

from ..folder import RunFolder
from ..sandbox.permissions import Guard

_FILE_COMMANDS = frozenset(
    {"mkdir", "rmdir", "touch", "cp", "mv", "rm", "ln", "cd", "echo", "cat", "head", "tail", "ls"}
    | {"unzip", "tar", "gunzip", "gzip", "zip"}
)
_SEPARATORS = ("&&", "||", ";", "|", "&", "(")


def can_run(line: str) -> bool:
    """`line` begins with its `!` or `%`."""
    lexer = shlex.shlex(line[1:], posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:  # A quotation is open, or the line goes on in the next.
        return False
    programs = {word for before, word in itertools.pairwise([";", *words]) if before in _SEPARATORS}
    is_plain = bool(words) and programs <= _FILE_COMMANDS and not re.search(r"`|[$<>]\(", line)
    return is_plain and RunFolder(Path(os.environ[MARK])).get(Guard) is Guard.VIEW


def run(line: str, names: dict[str, object]) -> None:
    """As IPython does: `{x}` and `$x` are Python's values, and a failure does not end the cell."""

    def value(match: re.Match[str]) -> str:
        try:
            return str(eval(match[1] or match[2], names))
        except (NameError, SyntaxError):  # The shell's own variables and braces stay.
            return match[0]

    is_a_magic, line = line[0] == "%", re.sub(r"(?<!\$)\{([^{},]+)\}|\$(\w+)", value, line[1:])
    if not (is_a_magic and line.split()[0] == "cd"):
        subprocess.run(["bash", "-c", line], stdin=subprocess.DEVNULL, check=False)
    elif os.path.isdir(folder := os.path.expanduser(" ".join(shlex.split(line)[1:]) or "~")):
        os.chdir(folder)
