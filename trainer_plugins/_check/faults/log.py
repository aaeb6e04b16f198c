"""Stores findings as they occur, so that a crash, a hang or a forked worker loses none."""

import contextlib
import itertools
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from ..._base.frames import frames, package_of
from ..._base.ranks import own_ranks, rank
from ..._findings.finding import Finding
from ..._findings.ledger import Explanation, finding_at, rename_devices
from ..._findings.report import Report
from ..._findings.site import Site
from . import diagnose, hang
from .evidence import Evidence

if TYPE_CHECKING:
    from ...simulator._faults import Fault

_NOT_LIBRARIES = (None, "python", "trainer_plugins")


def stored_findings(directory: Path) -> list[Finding]:
    """Those of all processes and threads, by rank and then in order."""
    return [f for path in sorted(directory.glob("finding.*")) for f in Report._load(path).findings]


class FaultLog:
    """Listens to the simulator. Each finding has a file, so no process needs a lock."""

    def __init__(self, directory: Path, device_names: Mapping[str, str]) -> None:
        self._directory, self._device_names = directory, device_names
        self._faults, self._lock = Report(), threading.RLock()
        self._numbers = itertools.count()
        self._files: dict[
            int, tuple[Finding, Path, int]
        ] = {}  # by id, with the process that made it
        self._errors: dict[int, list[BaseException]] = defaultdict(list)  # by the finding's id
        self._by_text: dict[str, Finding] = {}

    def store(self, finding: Finding) -> None:
        name = f"finding.{rank():05}.{os.getpid():08}.{next(self._numbers):08}"
        _, path, _ = self._files.setdefault(
            id(finding), (finding, self._directory / name, os.getpid())
        )
        alone = Report()
        alone._add(finding)
        alone.save(path)

    def refused(self, fault: "Fault") -> None:
        words = Explanation(str(fault.error), fault.operands, fault.fix)
        words = words.renaming_devices(self._device_names)
        site = Site.of_caller(fault.frame)
        self._add(finding_at(site, fault.kind, fault.operator, words, repaired=False), fault.error)

    def failed(self, error: Exception, arguments: tuple[Any, ...]) -> None:
        from ..._repair.call import Call
        from ..._torch_compat import without_modes

        if not any(error is known for errors in self._errors.values() for known in errors):
            with without_modes():
                tensors = list(Call(print, arguments, {}).tensors().values())
                self._diagnose(
                    Evidence(error, self._text(error), tensors, list(frames(sys._getframe(2))))
                )

    def waiting(self, operation: str) -> contextlib.AbstractContextManager[None]:
        return hang.leaving_word(self._directory, operation)

    def _text(self, error: BaseException) -> str:
        return rename_devices(str(error), self._device_names)

    def _diagnose(self, evidence: Evidence) -> Finding | None:
        if (diagnosis := diagnose(evidence)) is None:
            return None
        kind, words = diagnosis[0], diagnosis[1].renaming_devices(self._device_names)
        blank = Finding(
            kind.value, "", 0, "unknown", 1, words.fix, words.problem, "", "", words.operands, False
        )
        blank.ranks = own_ranks()
        return self._add(evidence.located(blank), evidence.error)

    def _add(self, finding: Finding, error: BaseException) -> Finding:
        with self._lock:
            held = self._by_text[self._text(error)] = self._faults._add(finding)
            self._errors[id(held)][1:] = [error]  # the first and the last: each holds frames
            self.store(held)
        return held

    def explain_fatal(self, error: BaseException) -> Finding | None:
        """The finding behind the error that ends the script. It may quote another thread's."""
        text = self._text(error)
        known = next(
            (f for quoted, f in reversed(self._by_text.items()) if quoted and quoted in text), None
        )
        if known is not None and "Traceback of TorchScript" in text:
            self._withdraw(known)  # the simulator saw only the Python line that called it
            known = self._add(Evidence(error, text, None).located(known), error)
        if known is not None:
            self._errors[id(known)].clear()  # whoever caught it on the way has not handled it
            return known
        of_a_child = (
            f for f in stored_findings(self._directory) if not f.repaired and f.problem in text
        )
        if found := next(of_a_child, None) or self._diagnose(Evidence(error, text, None)):
            self._errors[id(found)].clear()
        return found

    def _withdraw(self, finding: Finding) -> None:
        self._files.pop(id(finding))[1].unlink()

    def finish(self) -> None:
        """Store the final counts, and take back what a library has dealt with."""
        for finding, _, process in list(self._files.values()):
            if process != os.getpid():  # a forked child has inherited it
                continue
            if self._was_handled_by_a_library(finding):
                self._withdraw(finding)
            else:
                self.store(finding)

    def _was_handled_by_a_library(self, finding: Finding) -> bool:
        """A library that tries an operation and falls back does the same on a GPU."""
        # The traceback of a caught error starts at the frame that caught it.
        catchers = [error.__traceback__ for error in self._errors[id(finding)]]
        return bool(catchers) and all(map(_stays_in_a_library, catchers))


def _stays_in_a_library(catcher: TracebackType | None) -> bool:
    """Not so for a framework that catches whatever the user's main function raises."""
    packages = [package_of(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(catcher)]
    return bool(packages) and packages[0] not in _NOT_LIBRARIES and None not in packages
