"""Decides, from what the ranks have reported and from nothing else."""

import dataclasses
import enum
from collections.abc import Iterable

from ..._base.cards import GIB, MIB, in_gib
from ..._findings.finding import NOT_FINITE, RANK_GONE, UNTRACED, Finding, Kind, Outcome, counted
from ..._findings.report import Report
from ..._launch.containment.effects import Effects
from ..._launch.failures import Cause, Failure
from ..measurement import Measurement
from ..messages import Coverage, Numbers
from .gathering import Reported

_NOTHING_RAN = "nothing ran on the device: the script does not train, or has use_cpu=True"
_DISK = ("checkpoint_bytes", "checkpoints_kept")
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
    numbers: Numbers = dataclasses.field(default_factory=lambda: Numbers({}))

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


def decide(reported: Reported) -> Verdict:
    reported = _after_the_autopsy(reported)
    failure, coverage = reported.failure, reported.coverage
    if coverage.stopped and failure and failure.is_consequence:
        failure = None  # the other ranks have missed the one that we stopped
    findings = reported.findings
    if (coverage.stopped or failure) and not (failure and failure.is_consequence):
        # A rank has gone for a reason of its own, so those that wait for it are not at fault.
        findings = tuple(finding for finding in findings if finding.operation != RANK_GONE)
    if any(finding.operation == NOT_FINITE for finding in findings):
        # The rank on which a NaN began has named its line, and the others only received it.
        findings = tuple(finding for finding in findings if finding.operation != UNTRACED)
    report, ignored = _merged(findings), _merged(reported.ignored).findings
    has_run = coverage.used_device or any(
        f.kind not in (Kind.MEMORY, Kind.LEARNING) for f in (*findings, *ignored)
    )
    if failure is None and not has_run:
        failure = Failure(Cause.ENVIRONMENT, _NOTHING_RAN)
    failure = reported.effects.explain(failure and _in_the_light_of(report.findings, failure))
    notes = [note.message for note in reported.notes]
    if ignored:
        notes.append(f"{counted(len(ignored), 'finding')} ignored by a comment")
    if coverage.checkpoint_bytes:
        notes.append(_on_the_disk(coverage))
    stand_ins = tuple(dict.fromkeys(note.stand_in for note in reported.notes if note.stand_in))
    missing = tuple(sorted({note.missing for note in reported.notes if note.missing}))
    rest = reported.effects, reported.memory, reported.last_lines, missing
    return Verdict(report, failure, coverage, tuple(notes), stand_ins, *rest)


def _merged(findings: Iterable[Finding]) -> Report:
    """Where one rank has found the row behind a fault, the others' findings join its own."""
    findings, report = list(findings), Report()
    with_a_row = {finding._line_key: finding for finding in findings if finding.subject}
    for finding in findings:
        known = finding if finding.subject else with_a_row.get(finding._line_key, finding)
        words = {name: getattr(known, name) for name in ("subject", "problem", "fix")}
        report._add(dataclasses.replace(finding, **words))
    return report


def _in_the_light_of(findings: list[Finding], failure: Failure) -> Failure:
    # Under `check`, a generator on the wrong device is replaced, and the job goes on.
    is_fatal = any(
        f.outcome not in (Outcome.REPAIRED, Outcome.SILENT) and f.kind != Kind.GENERATOR
        for f in findings
    )
    if failure.cause is Cause.EXIT and failure.status == 1 and is_fatal:
        # Hydra and the like print the error themselves, and exit.
        return Failure(Cause.FAULT, f"{failure.message}, so there may be more")
    if failure.cause is Cause.FAULT and not findings:
        return Failure(Cause.ERROR, _IGNORED_AND_FATAL)
    return failure


def _after_the_autopsy(reported: Reported) -> Reported:
    """An error is a finding unless something of ours may have caused it."""
    failure, autopsy = reported.failure, reported.autopsy
    if failure is None or autopsy is None:
        return reported
    if autopsy.departure:
        message = f"{failure.message}, and {autopsy.departure.reason}"
        failure = dataclasses.replace(failure, cause=Cause.DEPARTURE, message=message)
        return dataclasses.replace(reported, failure=failure)
    if autopsy.finding is None or reported.effects.may_have_caused(failure):
        return reported
    fault = Failure(
        Cause.FAULT, "the run stopped at a crash, so there may be more", failure.details
    )
    if reported.is_autopsy_ignored:
        return dataclasses.replace(reported, ignored=(*reported.ignored, autopsy.finding))
    findings = (*reported.findings, autopsy.finding)
    return dataclasses.replace(reported, failure=fault, findings=findings)


def _on_the_disk(ran: Coverage) -> str:
    words = f"a checkpoint takes {_in_units(ran.checkpoint_bytes)}"
    if not ran.checkpoints_kept:
        return f"{words}, and every one is kept"
    total = _in_units(ran.checkpoint_bytes * ran.checkpoints_kept)
    return f"{words}, and the disk holds up to {ran.checkpoints_kept:,} at once: {total}"


def _in_units(size: int) -> str:
    return in_gib(size) if size >= GIB / 10 else f"{size / MIB:.1f} MiB"


def of_both_runs(shrunk: Verdict, full_size: Verdict) -> Verdict:
    """Where both runs of --gpu have a word on a fault, the one with real values counts."""
    known = {finding._line_key for finding in shrunk.report.findings}
    more = (finding for finding in full_size.report.findings if finding._line_key not in known)
    failure = full_size.failure and full_size.failure.reworded("at full size, {}")
    steps = max(shrunk.coverage.steps, full_size.coverage.steps)
    planned = full_size.coverage.planned_steps or shrunk.coverage.planned_steps
    disk = {name: getattr(full_size.coverage, name) for name in _DISK}
    return Verdict(
        _merged([*shrunk.report.findings, *more]),
        shrunk.failure or failure,
        dataclasses.replace(shrunk.coverage, steps=steps, planned_steps=planned, **disk),
        tuple(dict.fromkeys((*full_size.notes, *shrunk.notes))),
        tuple(dict.fromkeys((*full_size.stand_ins, *shrunk.stand_ins))),
        shrunk.effects.joined(full_size.effects),
        full_size.memory,
        (shrunk if shrunk.failure else full_size).last_lines,
        tuple(sorted({*shrunk.not_installed, *full_size.not_installed})),
        shrunk.numbers,
    )
