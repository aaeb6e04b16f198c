"""Collects what a contained job tried to do, and tells the user."""

import dataclasses
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainer_plugins._core.findings.finding import listed
from trainer_plugins._core.notes import Note

from ..failures import Cause, Failure
from ..folder import RunFolder
from .permissions import Guard

# Files that nobody would miss, and the Hub's cache, whose downloads are kept.
_BYPRODUCTS = re.compile(
    r"/(__pycache__|\.locks|(models|datasets|spaces|kernels)--[^/]+)/|(\.lock|/CACHEDIR\.TAG)$"
)
_NEVER_OUR_GUARDS = (Cause.FAULT, Cause.INTERRUPT, Cause.SIMULATOR, Cause.MEMORY)


class Withheld(NamedTuple):
    """A message: a request or a program that acts elsewhere. The job went on without it."""

    what: str
    host: str | None = None

    @property
    def flag(self) -> str:
        return f"--allow-host {self.host}" if self.host else "--allow-writes"


class Denied(NamedTuple):
    """A message: a change to a file, which could be neither discarded nor allowed."""

    path: str


def withhold(folder: RunFolder, what: str, host: str | None = None) -> None:
    folder.post_once(Withheld(what, host), what)


@dataclasses.dataclass(frozen=True)
class Effects:
    """`discarded` holds the files that the job believes it has written or deleted."""

    discarded: tuple[str, ...] = ()
    withheld: tuple[Withheld, ...] = ()
    denied: tuple[Denied, ...] = ()
    guard: Guard | None = None

    @classmethod
    def of(cls, folder: RunFolder) -> "Effects":
        deleted = (os.fsdecode(mark.read_bytes()) for mark in folder.deleted.glob("*"))
        changed = {path for path in (*_written(folder), *deleted) if not _BYPRODUCTS.search(path)}
        return cls(
            tuple(sorted(changed)),
            tuple(sorted(folder.read(Withheld), key=lambda withheld: withheld.what)),
            tuple(sorted(folder.read(Denied))),
            folder.get(Guard),
        )

    def joined(self, other: "Effects") -> "Effects":
        discarded = tuple(sorted({*self.discarded, *other.discarded}))
        withheld = tuple(dict.fromkeys((*self.withheld, *other.withheld)))
        return dataclasses.replace(self, discarded=discarded, withheld=withheld)

    def notes(self) -> list[Note]:
        notes = []
        if self.discarded:
            folders = listed(_folders(self.discarded))
            notes.append(Note(f"discarded the writes to {folders}", is_a_detail=True))
        if self.withheld:
            notes.append(Note(f"{self._describe_the_withheld()} if the job needs that"))
        return notes

    def _describe_the_withheld(self) -> str:
        what = listed(withheld.what for withheld in self.withheld)
        flags = " ".join(dict.fromkeys(withheld.flag for withheld in self.withheld))
        return f"withheld {what}: try {flags}"

    def may_have_caused(self, failure: Failure) -> bool:
        """A withheld request gets an empty reply, and a withheld program leaves no file."""
        lacks_a_file = failure.cause is Cause.ENVIRONMENT
        is_missed = any(withheld.host or lacks_a_file for withheld in self.withheld)
        return bool(self.denied) or is_missed or self._hides_files_from(failure)

    def _hides_files_from(self, failure: Failure) -> bool:
        is_about_files = failure.cause in (Cause.ENVIRONMENT, Cause.EXIT)
        return is_about_files and bool(self.discarded) and self.guard is not Guard.VIEW

    def explain(self, failure: Failure | None) -> Failure | None:
        """`failure`, with our part in it. After a denial, a job has not run as it would."""
        if failure and failure.cause in _NEVER_OUR_GUARDS:
            return failure
        if self.denied:
            paths = listed(_short(denied.path) for denied in self.denied)
            message = (
                f"a change to {paths} was denied, since it cannot be thrown away on this machine. "
                "Check the job without that step, or let it write with --allow-writes"
            )
            return Failure(Cause.DEPARTURE, message, failure.details if failure else "")
        if failure and self.withheld:
            return failure.reworded(f"{{}}, perhaps because we {self._describe_the_withheld()}")
        if failure and self._hides_files_from(failure):
            return failure.reworded(
                "{}, perhaps because only Python sees the job's writes on this machine: "
                "try --allow-writes"
            )
        return failure


def _written(folder: RunFolder) -> Iterator[str]:
    for parent, _, names in os.walk(folder.files):
        for copy in (os.path.join(parent, name) for name in names):
            path, ours = copy.removeprefix(str(folder.files)), os.lstat(copy)
            if not (stat.S_ISSOCK(ours.st_mode) or _is_a_mere_copy(ours, path)):
                yield path


def _is_a_mere_copy(ours: os.stat_result, path: str) -> bool:
    """Another program may have changed the real file since we copied it, as with a log."""
    if not os.path.lexists(path):
        return False
    real = os.lstat(path)
    return real.st_mtime_ns == ours.st_mtime_ns or real.st_ctime_ns > ours.st_ctime_ns


def _short(path: str) -> str:
    return path.removeprefix(f"{os.getcwd()}/")


def _folders(paths: Iterable[str]) -> list[str]:
    """The entries of the working folder that hold these files, then the other outermost folders."""
    near = {_short(path).partition("/")[0] for path in paths if _short(path) != path}
    far: list[str] = []
    for parent in sorted({f"{os.path.dirname(p)}/" for p in paths if _short(p) == p}):
        if not (far and parent.startswith(far[-1])):
            far.append(parent)
    return [*sorted(near), *far]
