"""Runs a notebook's code cells as one script."""

import ast
import asyncio
import builtins
import dataclasses
import inspect
import json
import linecache
import os
import re
import sys
from pathlib import Path
from types import CodeType, ModuleType

from trainer_plugins._core.notes import note
from trainer_plugins._core.yaml_files import ConfigError

from . import shell_lines
from .loading import rewritten

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
_SHELL = "__shell_line__"  # the built-in name of what runs one
_MAX_BYTES = 200_000_000
_NOT_PYTHON = re.compile(r"(\s*)(([\w.,\s]+=\s*)?[!%].*|\?{1,2}[\w.]+|[\w.]+\?{1,2})\s*$")
_TIMED_LINE = re.compile(r"^(\s*)%time\s+")
_MAGICS_AROUND_PYTHON = ("%%time", "%%capture", "%%prun")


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
        vars(builtins)[_SHELL] = shell_lines.run
        os.chdir(self.path.parent)  # as Jupyter does
        sys.path[0], sys.argv = str(self.path.parent), [str(self.path), *self.arguments]
        for number, source in self.cells.items():
            code = _compile(source, f"{self.path} cell {number}", number)
            result = eval(code, vars(main))
            if code.co_flags & inspect.CO_COROUTINE:
                asyncio.run(result)


def notebook_of(file: str) -> str | None:
    """The notebook's path, if `file` names one of its cells."""
    cell = re.fullmatch(r"(.*\.ipynb) cell \d+", file)
    return cell[1] if cell else None


def _compile(source: str, name: str, number: int) -> CodeType:
    lines = [_TIMED_LINE.sub(r"\1", line) for line in re.split(r"\r\n|\r|\n", source)]
    first = next((line.split()[0] for line in lines if line.strip()), "")
    if first.startswith("%%") and first not in _MAGICS_AROUND_PYTHON:
        note(f"cell {number} is skipped: {first}")
        lines = []
    while True:
        try:
            code = compile("\n".join(lines), name, "exec", _FLAGS, True)
            break
        except SyntaxError as error:
            # The parser says which line it is, since a string or a formula may look the same.
            index = (error.lineno or 0) - 1
            if not (0 <= index < len(lines) and (magic := _NOT_PYTHON.match(lines[index]))):
                raise
            if (text := magic[2])[0] in "!%" and shell_lines.can_run(text):
                lines[index] = f"{magic[1]}{_SHELL}({text!r}, globals() | locals())"
                continue
            note(f"cell {number}, line {index + 1} is skipped: {lines[index].strip()}")
            replacement, is_continued = f"{magic[1]}pass", True
            while is_continued and index < len(lines):
                is_continued = lines[index].endswith("\\")
                lines[index], replacement, index = replacement, "", index + 1
    linecache.cache[name] = (0, None, [f"{line}\n" for line in lines], name)
    return rewritten(code, "\n".join(lines), _FLAGS)
