"""Runs a check, and puts its processes' results together."""

import enum
from typing import NamedTuple

from .._findings.report import Report
from .._launch.processes import Failure, launch, workspace
from .faults.log import stored_findings
from .job import USED_DEVICE, CheckJob


class Status(enum.IntEnum):
    """The exit statuses of `check`."""

    CLEAN = 0
    FOUND = 1
    UNCHECKED = 2


class Verdict(NamedTuple):
    """What was found, and why the job did not finish, if it did not."""

    report: Report
    failure: Failure | None

    @property
    def status(self) -> Status:
        if self.failure is not None and not self.failure.is_mismatch:
            return Status.UNCHECKED
        return Status.FOUND if self.report.findings else Status.CLEAN


def check(job: CheckJob, *, ranks: int, timeout: float) -> Verdict:
    with workspace() as directory:
        failure = launch(job, directory, ranks, timeout)
        report = stored_findings(directory)
        if failure is None and not (report.findings or (directory / USED_DEVICE).exists()):
            failure = Failure(
                "nothing ran on the device, so nothing was checked. Does the script train, and "
                "without use_cpu=True?"
            )
    return Verdict(report, failure)
