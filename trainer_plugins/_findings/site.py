"""The line to blame for a fault."""

import inspect
import linecache
import sys
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .._base.frames import PLUMBING, frames, layers_of, package_of


class Site(NamedTuple):
    """One instruction. If it is in a library, `user` is the nearest line of the user's."""

    code: CodeType
    line: int
    instruction: int = -1
    user: tuple[str, int] | None = None

    @classmethod
    def of_caller(cls, start: FrameType | None = None) -> "Site":
        stack = frames(start or sys._getframe(1))
        for frame in stack:
            package = package_of(frame.f_code.co_filename)
            if package not in PLUMBING:
                break
        return cls(
            frame.f_code, frame.f_lineno, frame.f_lasti, _user_line(stack) if package else None
        )

    @classmethod
    def of_definition(cls, function: Any) -> "Site":
        """The first line of a function, or of an object's `__call__`."""
        *_, innermost = layers_of(function)
        if not inspect.isfunction(innermost):
            *_, innermost = layers_of(type(innermost).__call__)
        if not inspect.isfunction(innermost):
            return cls.of_caller()
        code = innermost.__code__
        user = _user_line(frames()) if package_of(code.co_filename) else None
        return cls(code, code.co_firstlineno, user=user)


def source_line(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()


def library_of(file: str) -> str | None:
    """The name and version of the library that holds `file`, or None if it is the user's."""
    package = package_of(file)
    version = getattr(sys.modules.get(package or ""), "__version__", "")
    return package and f"{package} {version}".strip()


def _user_line(stack: Iterable[FrameType]) -> tuple[str, int] | None:
    for frame in stack:
        if package_of(frame.f_code.co_filename) is None:
            return frame.f_code.co_filename, frame.f_lineno
    return None
