"""Finds the source line to blame for a fault."""

import inspect
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from ..foreign import Function
from ..frames import PLUMBING, frames, layers_of, package_of
from .finding import Finding, short_path

_IGNORE = re.compile(r"""#\s*trainer-plugins:\s*ignore\b[^"']*$""")


class Site(NamedTuple):
    """One instruction. If it is in a library, `user` is the nearest line of the user's."""

    code: CodeType
    line: int
    instruction: int = -1
    user: tuple[str, int] | None = None

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def place(self) -> str:
        """The user's line, as it is shown."""
        file, line = self.user or (self.file, self.line)
        return f"{short_path(file)}:{line}"

    @classmethod
    def of_caller(cls, start: FrameType | None = None) -> "Site":
        return cls.to_blame(_sites(frames(start or sys._getframe(1))))

    @classmethod
    def to_blame(cls, stack: Iterable["Site"]) -> "Site":
        """Returns the innermost site outside torch and other code that only passes a call on."""
        stack = iter(stack)
        for site in stack:
            if (package := package_of(site.file)) not in PLUMBING:
                break
        return site._replace(user=_user_line(stack)) if package else site

    @classmethod
    def of_text(cls, file: str, line: int, function: str) -> "Site":
        """Returns the site of a frame that we know only from a quoted traceback."""
        return cls(compile("", file, "exec").replace(co_name=function), line)

    @classmethod
    def of_definition(cls, function: Function) -> "Site":
        """The first line of a function, or of an object's `__call__`."""
        *_, innermost = layers_of(function)
        if not inspect.isfunction(innermost):
            *_, innermost = layers_of(type(innermost).__call__)
        if not inspect.isfunction(innermost):
            return cls.of_caller()
        code = innermost.__code__
        user = _user_line(_sites(frames())) if package_of(code.co_filename) else None
        return cls(code, code.co_firstlineno, user=user)


def source_line(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()


def is_ignored(finding: Finding) -> bool:
    return any(map(_IGNORE.search, (finding.source, source_line(*finding._users_line))))


def library_of(file: str) -> str | None:
    """The name and version of the library that holds `file`, or None if it is the user's."""
    package = package_of(file)
    version = getattr(sys.modules.get(package or ""), "__version__", "")
    return package and f"{package} {version}".strip()


def _sites(stack: Iterable[FrameType]) -> Iterator[Site]:
    return (Site(frame.f_code, frame.f_lineno, frame.f_lasti) for frame in stack)


def _user_line(stack: Iterable[Site]) -> tuple[str, int] | None:
    return next(((site.file, site.line) for site in stack if package_of(site.file) is None), None)
