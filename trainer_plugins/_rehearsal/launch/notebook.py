"""Runs a notebook's code cells as one script."""

import ast
import asyncio
import builtins
import contextlib
import dataclasses
import functools
import inspect
import json
import linecache
import os
import re
import sys
from pathlib import Path
from types import CodeType, ModuleType

from trainer_plugins._core.yaml_files import ConfigError

from .loading import rewritten
from .magics import Shell

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_SHELL = "__shell__"  # a built-in name, since a cell may import another `get_ipython`
_MAX_BYTES = 200_000_000
_MAGIC = re.compile(r"(\s*)([\w.,\s]+=\s*)?(?:!+(.*)|%+(\w*)\s*(.*))")
_HELP = re.compile(r"(\s*)(\?{1,2}[\w.]+|[\w.]+\?{1,2})\s*$")
_TIMED_LINE = re.compile(r"^(\s*(?:[\w.,\s]+=\s*)?)%time\s+")
_CELL_MAGIC = re.compile(r"\s*%%(\w+)[ \t]*(.*)\n?([\s\S]*)")
_MAGICS_AROUND_PYTHON = ("time", "capture", "prun")


@dataclasses.dataclass(frozen=True)
class Notebook:
    """Each code cell, by its number among all cells, from 1."""

    path: Path
    cells: dict[int, str]
    arguments: list[str]

    @classmethod
    def read(cls, path: Path, arguments: list[str], content: bytes = b"") -> "Notebook":
        if path.stat().st_size > _MAX_BYTES:
            raise ConfigError(f"{path}: the notebook is over 200 MB; clear its outputs")
        try:
            cells = enumerate(json.loads(content or path.read_bytes())["cells"], start=1)
            code = {n: "".join(cell["source"]) for n, cell in cells if cell["cell_type"] == "code"}
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ConfigError(
                f"{path}: not a notebook of format 4 ({error!r}); save it again from Jupyter"
            ) from None
        return cls(path.absolute(), code, arguments)

    def __call__(self) -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(builtins).setdefault("display", print)
        vars(builtins)[_SHELL] = shell = Shell()
        vars(main)["get_ipython"] = lambda: shell
        os.chdir(self.path.parent)  # as Jupyter does
        sys.path[0], sys.argv = str(self.path.parent), [str(self.path), *self.arguments]
        cells = [(source, f"{self.path} cell {number}") for number, source in self.cells.items()]
        for cell in cells:  # As in a script, what later code says can decide how we cut the run.
            with contextlib.suppress(SyntaxError):  # It is raised again in the cell's own turn.
                _compile(*cell)
        for cell in cells:
            result = eval(code := _compile(*cell), vars(main))
            if code.co_flags & inspect.CO_COROUTINE:
                asyncio.run(result)


def notebook_of(file: str) -> str | None:
    """The notebook's path, if `file` names one of its cells."""
    cell = re.fullmatch(r"(.*\.ipynb) cell \d+", file)
    return cell[1] if cell else None


@functools.cache
def _compile(source: str, name: str) -> CodeType:
    source = re.sub(r"\r\n?", "\n", source)
    lines = [_TIMED_LINE.sub(r"\1", line) for line in source.split("\n")]
    if magic := _CELL_MAGIC.match(source):
        if magic[1] not in _MAGICS_AROUND_PYTHON:
            text = magic[3].removesuffix("\n") + "\n"
            lines = [f"{_SHELL}.run_cell_magic({magic[1]!r}, {magic[2].strip()!r}, {text!r})"]
        elif not re.search(r"(^|\s)\w", magic[2]):  # `%%capture name` would set a variable.
            lines[source.count("\n", 0, magic.start(1))] = ""
    while True:
        try:
            code = compile("\n".join(lines), name, "exec", _FLAGS, True)
            break
        except SyntaxError as error:
            # The parser says which line it is, since a string or a formula may look the same.
            index = (error.lineno or 0) - 1
            if not (0 <= index < len(lines) and _translate(lines, index)):
                raise
    linecache.cache[name] = (0, None, [f"{line}\n" for line in lines], name)
    return rewritten(code, "\n".join(lines), _FLAGS)


def _translate(lines: list[str], index: int) -> bool:
    """Turns a line of IPython's into Python. Returns False if it is not one."""
    if question := _HELP.match(lines[index]):
        lines[index] = f"{question[1]}pass"
        return True
    line, last = lines[index], index
    while line.endswith("\\") and last + 1 < len(lines):
        last += 1
        line = f"{line[:-1]} {lines[last].strip()}"
    if (magic := _MAGIC.fullmatch(line.rstrip())) is None:
        return False
    indent, target, command, name, arguments = magic.groups()
    if command is None:
        call = f"run_line_magic({name!r}, {arguments!r})"
    else:
        call = f"{'getoutput' if target else 'system'}({command.strip()!r})"
    lines[index : last + 1] = [f"{indent}{target or ''}{_SHELL}.{call}", *[""] * (last - index)]
    return True
