"""Stores findings as they occur, so that a crash, a hang or a forked worker loses none."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ..._base.frames import package_of
from ..._findings.finding import Finding
from ..._findings.ledger import Explanation, finding_at
from ..._findings.report import Report
from ..._findings.site import Site

if TYPE_CHECKING:
    from ..._repair.policy import Policy
    from ...simulator._faults import Fault

_NOT_LIBRARIES = (None, "python", "trainer_plugins")


def stored_findings(directory: Path) -> Report:
    """The findings of all ranks, workers and threads: first the repaired ones."""
    report = Report()
    for path in (*sorted(directory.glob("repairs.*")), *sorted(directory.glob("faults.*"))):
        for finding in Report._load(path).findings:
            report._add(finding)
    return report


class FaultLog:
    """Listens to the simulator. Each thread of each process has a file, so none needs a lock."""

    def __init__(self, directory: Path, rank: int, policy: "Policy") -> None:
        self._directory, self._rank, self._policy = directory, rank, policy
        self._reports: dict[Path, Report] = defaultdict(Report)
        self._errors: dict[int, list[Exception]] = defaultdict(list)  # by the finding's id
        self.fatal: Finding | None = None  # the one that ended the run

    def _own_path(self) -> Path:
        return self._directory / f"faults.{self._rank}.{os.getpid()}.{threading.get_ident()}"

    def __call__(self, fault: "Fault") -> None:
        words = Explanation(str(fault.error), fault.operands, fault.fix)
        words = words.renaming_devices(self._policy.device_names)
        site = Site.of_caller(fault.frame)
        finding = self.add(finding_at(site, fault.kind, fault.operator, words, repaired=False))
        self._errors[id(finding)][1:] = [fault.error]  # the first and the last: each holds frames

    def add(self, finding: Finding) -> Finding:
        path = self._own_path()
        held = self._reports[path]._add(finding)
        self._reports[path].save(path)
        return held

    def findings(self) -> list[Finding]:
        """This rank's, from its workers too."""
        paths = self._directory.glob(f"faults.{self._rank}.*")
        return [finding for path in paths for finding in Report._load(path).findings]

    def withdraw(self, is_void: Callable[[Finding], bool]) -> None:
        """Take back some of this thread's findings."""
        path, kept = self._own_path(), Report()
        for finding in self._reports[path].findings:
            if not is_void(finding):
                kept._add(finding)
        self._reports[path] = kept
        kept.save(path)

    def was_handled_by_a_library(self, finding: Finding) -> bool:
        """A library that tries an operation and falls back does the same on a GPU."""
        # The traceback of a caught error starts at the frame that caught it.
        catchers = [error.__traceback__ for error in self._errors[id(finding)]]
        return (
            finding != self.fatal
            and bool(catchers)
            and all(
                catcher and package_of(catcher.tb_frame.f_code.co_filename) not in _NOT_LIBRARIES
                for catcher in catchers
            )
        )
