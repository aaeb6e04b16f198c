"""Decides, from what the ranks have reported and from nothing else."""

import copy
import dataclasses
import enum
from collections.abc import Iterable

from ..._findings.finding import RANK_GONE, Finding, Kind, Outcome, counted
from ..._findings.report import Report
from ..._launch.containment.effects import Effects
from ..._launch.failures import Cause, Failure
from ..measurement import Measurement
from ..messages import Coverage, Settings
from .gathering import Reported

_NOTHING_RAN = "nothing ran on the device: the script does not train, or has use_cpu=True"
_IGNORED_AND_FATAL = "the run stopped at a finding that is ignored, and that cannot be repaired"


class Status(enum.IntEnum):
    """The exit statuses of `check`."""

    CLEAN = 0
    FOUND = 1
    UNCHECKED = 2


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What was found, why the job did not finish if it did not, and how much of it ran."""

    report: Report
    failure: Failure | None
    coverage: Coverage = dataclasses.field(default_factory=Coverage)
    notes: tuple[str, ...] = ()
    stand_ins: tuple[str, ...] = ()
    effects: Effects = dataclasses.field(default_factory=Effects)
    memory: Measurement | None = None
    last_lines: str = ""
    not_installed: tuple[str, ...] = ()  # of the packages that were stood in for

    @property
    def status(self) -> Status:
        is_too_large = any(finding.kind == Kind.MEMORY for finding in self.report.findings)
        # A job that does not fit has its answer, whatever else has gone wrong.
        if self.failure and self.failure.cause is not Cause.FAULT and not is_too_large:
            return Status.UNCHECKED
        return Status.FOUND if self.report.findings else Status.CLEAN

    @property
    def is_interrupted(self) -> bool:
        return self.failure is not None and self.failure.cause is Cause.INTERRUPT

    def with_notes(self, *notes: str) -> "Verdict":
        return dataclasses.replace(self, notes=(*self.notes, *notes))


def decide(reported: Reported, settings: Settings) -> Verdict:
    failure, coverage = reported.failure, reported.coverage
    if coverage.stopped and failure and failure.is_consequence:
        failure = None  # the other ranks have missed the one that we stopped
    findings = reported.findings
    if (coverage.stopped or failure) and not (failure and failure.is_consequence):
        # A rank has gone for a reason of its own, so those that wait for it are not at fault.
        findings = tuple(finding for finding in findings if finding.operation != RANK_GONE)
    report, ignored = _merged(findings), _merged(reported.ignored).findings
    has_run = coverage.used_device or any(f.kind != Kind.MEMORY for f in (*findings, *ignored))
    if failure is None and not has_run:
        failure = Failure(Cause.ENVIRONMENT, _NOTHING_RAN)
    failure = reported.effects.explain(failure and _in_the_light_of(report.findings, failure))
    notes = [note.message for note in reported.notes]
    if ignored:
        notes.append(f"{counted(len(ignored), 'finding')} ignored by a comment")
    if failure and failure.details and failure.cause in (Cause.ERROR, Cause.ENVIRONMENT):
        notes += _departures(coverage, settings)
    stand_ins = tuple(dict.fromkeys(note.stand_in for note in reported.notes if note.stand_in))
    missing = tuple(sorted({note.missing for note in reported.notes if note.missing}))
    rest = reported.effects, reported.memory, reported.last_lines, missing
    return Verdict(report, failure, coverage, tuple(notes), stand_ins, *rest)


def _merged(findings: Iterable[Finding]) -> Report:
    report = Report()
    for finding in findings:
        report._add(copy.copy(finding))
    return report


def _in_the_light_of(findings: list[Finding], failure: Failure) -> Failure:
    # Under `check`, a generator on the wrong device is replaced, and the job goes on.
    is_fatal = any(f.outcome is not Outcome.REPAIRED and f.kind != Kind.GENERATOR for f in findings)
    if failure.cause is Cause.EXIT and failure.status == 1 and is_fatal:
        # Hydra and the like print the error themselves, and exit.
        return Failure(Cause.FAULT, f"{failure.message}, so there may be more")
    if failure.cause is Cause.FAULT and not findings:
        return Failure(Cause.ERROR, _IGNORED_AND_FATAL)
    return failure


def _departures(ran: Coverage, settings: Settings) -> list[str]:
    wider = "" if settings.keep_width else "--keep-width, or "
    causes = {
        f"--shrink, which changes sizes and values: try {wider}without it": ran.shrunk,
        "--steps, which cuts the run short: try more": ran.is_short,
    }
    return [f"the error may come from {cause}" for cause, is_so in causes.items() if is_so]


def of_both_runs(shrunk: Verdict, full_size: Verdict) -> Verdict:
    """Where both runs of --gpu have a word on a fault, the one with real values counts."""
    known = {finding._key for finding in shrunk.report.findings}
    more = (finding for finding in full_size.report.findings if finding._key not in known)
    failure = full_size.failure and full_size.failure.reworded("at full size, {}")
    steps = max(shrunk.coverage.steps, full_size.coverage.steps)
    planned = full_size.coverage.planned_steps or shrunk.coverage.planned_steps
    return Verdict(
        _merged([*shrunk.report.findings, *more]),
        shrunk.failure or failure,
        dataclasses.replace(shrunk.coverage, steps=steps, planned_steps=planned),
        tuple(dict.fromkeys((*full_size.notes, *shrunk.notes))),
        tuple(dict.fromkeys((*full_size.stand_ins, *shrunk.stand_ins))),
        shrunk.effects.joined(full_size.effects),
        full_size.memory,
        (shrunk if shrunk.failure else full_size).last_lines,
        tuple(sorted({*shrunk.not_installed, *full_size.not_installed})),
    )
