"""Runs the shell lines and magics of a notebook that are safe here, and skips the others aloud."""

import itertools
import os
import re
import shlex
import subprocess
from pathlib import Path
from types import FrameType

from trainer_plugins._core.frames import frames, locals_of
from trainer_plugins._core.notes import note
from trainer_plugins._core.ranks import MARK

from ..folder import RunFolder
from ..sandbox.permissions import Guard

_FILE_COMMANDS = frozenset(
    {"mkdir", "rmdir", "touch", "cp", "mv", "rm", "ln", "chmod", "cd", "pwd", "set", "echo", "cat"}
    | {"head", "tail", "wc", "ls", "unzip", "tar", "gunzip", "gzip", "zip"}
)
# These install or display. Later cells of a notebook that starts here do not miss them.
_DISPENSABLE = frozenset(
    {"pip", "pip3", "uv", "conda", "mamba", "apt", "apt-get", "nvidia-smi", "nvcc", "df", "du"}
    | {"free", "echo", "ls", "cat", "head", "tail", "grep", "pwd", "matplotlib", "load_ext"}
    | {"reload_ext", "autoreload", "config", "tensorboard", "timeit", "html", "markdown"}
)
_SEPARATORS = ("&&", "||", ";", "|", "&", "(")
_NOT_INSTALLED = 127  # the shell's exit status


class Shell:
    """Stands in for `get_ipython()`, with IPython's names for the methods.

    Shell commands run if they only touch files, and the guard discards what they do. Any other
    line is skipped, and `check` counts that as a departure: a later cell may miss its effect.
    """

    def __init__(self) -> None:
        self.config: dict[str, object] = {}

    def system(self, command: str) -> None:
        _run(_expanded(command), f"!{command}")

    def getoutput(self, command: str) -> list[str]:
        return _run(_expanded(command), f"!{command}", is_captured=True)

    def run_line_magic(self, name: str, line: str) -> None:
        words, shown = _expanded(line), f"%{name} {line}".strip()
        if name in ("env", "set_env") and (pair := re.fullmatch(r"(\w+)[=\s]+(.*)", words)):
            os.environ[pair[1]] = pair[2]
        elif name != "cd":
            _run(f"{name} {words}", shown)
        elif (folder := _path(words or "~")).is_dir():
            os.chdir(folder)
        else:
            _skip(shown, is_missed=True)

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        if name in ("writefile", "file"):
            mode = "a" if line.startswith(("-a", "--a")) else "w"
            with _path(_expanded(line)).open(mode) as file:
                file.write(cell)
        elif name in ("bash", "sh", "shell") and not line:
            _run(cell, f"%%{name}")
        else:
            _skip(f"%%{name}", is_missed=name not in _DISPENSABLE)


def _run(command: str, shown: str, *, is_captured: bool = False) -> list[str]:
    """Returns the lines of output if they are captured. A failure does not end the cell."""
    programs = _programs(command)
    can_discard = RunFolder(Path(os.environ[MARK])).get(Guard) is Guard.VIEW
    if programs and programs <= _FILE_COMMANDS and can_discard:
        output = subprocess.PIPE if is_captured else None
        words = ["bash", "-c", command]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=output, check=False)
        if done.returncode != _NOT_INSTALLED:
            return os.fsdecode(done.stdout or b"").splitlines()
    is_dispensable = programs is not None and programs <= _DISPENSABLE
    writes = re.search(r"\s[12&]?>>?(?!&|\s*/dev/null)", command)
    _skip(shown, is_missed=is_captured or bool(writes) or not is_dispensable)
    return []


def _programs(command: str) -> set[str] | None:
    """The programs that a command starts, or None if we cannot tell."""
    programs: set[str] = set()
    for line in re.sub(r"\S*python[\d.]* -m (?=pip )|\\\n", " ", command).splitlines():
        lexer = shlex.shlex(re.sub(r"(^|\s)#.*", "", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        try:
            words = list(lexer)
        except ValueError:  # A quotation is open.
            return None
        programs |= {b for a, b in itertools.pairwise([";", *words]) if a in _SEPARATORS}
    return None if re.search(r"`|[$<>]\(", command) else programs


def _skip(shown: str, *, is_missed: bool) -> None:
    frame = _cell()
    place = f"{frame.f_code.co_filename.rpartition('.ipynb ')[2]}, line {frame.f_lineno}"
    note(f"{place} is skipped: {shown}", departure=f"skipped {shown}" if is_missed else None)


def _expanded(text: str) -> str:
    """As in IPython, `{x}` and `$x` are Python's values."""
    frame = _cell()

    def value(match: re.Match[str]) -> str:
        try:
            return str(eval(match[1] or match[2], frame.f_globals | locals_of(frame)))
        except (NameError, SyntaxError):  # The shell's own variables and braces stay.
            return match[0]

    return re.sub(r"(?<!\$)\{([^{},]+)\}|\$(\w+)", value, text)


def _path(arguments: str) -> Path:
    names = (word for word in shlex.split(arguments) if not word.startswith("-"))
    return Path(" ".join(names)).expanduser()


def _cell() -> FrameType:
    return next(frame for frame in frames() if frame.f_globals is not globals())
