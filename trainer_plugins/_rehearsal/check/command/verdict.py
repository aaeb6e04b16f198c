"""Decides, from what the ranks have reported and from nothing else."""

import dataclasses
import enum
from collections.abc import Iterable

from trainer_plugins._core.cards import GIB, in_gib
from trainer_plugins._core.findings.finding import (
    NOT_FINITE,
    RANK_GONE,
    UNTRACED,
    Finding,
    Kind,
    Outcome,
    counted,
)
from trainer_plugins._core.findings.report import Report
from trainer_plugins._core.notes import Note

from ...failures import Cause, Failure
from ...sandbox.effects import Effects
from ..measurement import Measurement
from ..messages import CUTS, Branches, Coverage, Departed, Departure, Error, Numbers, Place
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
class Unsettled:
    """An error, or an exit status, that came after we had departed from the real run."""

    raised: Failure
    error: Error | None
    departures: tuple[Departed, ...]
    tried: tuple[str, ...] = ()  # what each rerun has shown

    @property
    def place(self) -> Place:
        return self.error.place if self.error else Place()

    @property
    def kinds(self) -> frozenset[Departure]:
        """Of the departures before it. A rerun with any of them may skip its place."""
        return frozenset(departure.kind for departure in self.departures)

    @property
    def suspects(self) -> frozenset[Departure]:
        return self.kinds & self.error.suspects if self.error else self.kinds

    @property
    def failure(self) -> Failure:
        """As the user reads it: the error and its line, what we changed, and how to settle it."""
        changes = ", and ".join(
            f"{each.words} after {counted(each.steps, 'step')}" if each.steps else each.words
            for each in self.departures
        )
        last = max(self.kinds, key=list(Departure).index)
        message = (
            f"unconfirmed: {self.raised.message}. That may be our doing, since we had "
            f"{'; '.join([changes, *self.tried])}. To settle it, try {last.value}"
        )
        return dataclasses.replace(self.raised, cause=Cause.DEPARTURE, message=message)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What was found, why the job did not finish if it did not, and how much of it ran."""

    report: Report
    failure: Failure | None
    coverage: Coverage = dataclasses.field(default_factory=Coverage)
    notes: tuple[Note, ...] = ()
    stand_ins: tuple[str, ...] = ()
    effects: Effects = dataclasses.field(default_factory=Effects)
    memory: Measurement | None = None
    last_lines: str = ""
    not_installed: tuple[str, ...] = ()  # of the packages that were stood in for
    numbers: Numbers = dataclasses.field(default_factory=lambda: Numbers({}))
    branches: Branches = dataclasses.field(default_factory=lambda: Branches.of_all([]))
    ending: object = None  # tells one error or exit from another
    doubt: Unsettled | None = None
    passed: frozenset[int] = frozenset()  # of the places that a rerun was given
    cpu_seconds: float = 0
    spared_seconds: float = 0  # by cutting slow evaluations

    @property
    def status(self) -> Status:
        is_too_large = any(finding.kind == Kind.MEMORY for finding in self.report.findings)
        # A job that does not fit has its answer, whatever else has gone wrong.
        if self.report.findings and (is_too_large or self.doubt):
            return Status.FOUND
        if self.failure and self.failure.cause is not Cause.FAULT:
            return Status.UNCHECKED
        return Status.FOUND if self.report.findings else Status.CLEAN

    def has(self, doubt: Unsettled) -> bool:
        """Whether this run has ended as the doubted one did."""
        return self.ending == _ending(doubt.raised, doubt.error)

    def has_proved(self, doubt: Unsettled) -> bool:
        """Whether the doubted error is among this run's findings."""
        found = {finding._line_key for finding in self.report.findings}
        return doubt.error is not None and doubt.error.finding._line_key in found

    def left_with(self, doubt: Unsettled) -> "Verdict":
        """Returns the verdict for an error that no rerun has settled."""
        if doubt.error and doubt.error.is_likely:
            return self.with_the_crash(doubt.raised, doubt.error)
        return dataclasses.replace(self, failure=doubt.failure, doubt=doubt)

    def with_the_crash(self, raised: Failure, error: Error) -> "Verdict":
        report = _merged([*self.report.findings, error.finding])
        return dataclasses.replace(
            self, report=report, failure=_failure_at(error, raised), doubt=None
        )

    def with_its_sure_findings(self) -> "Verdict":
        """A job that is killed has not taken back the errors that its libraries have handled."""
        sure = (f for f in self.report.findings if f.outcome in (Outcome.REPAIRED, Outcome.SILENT))
        return dataclasses.replace(self, report=_merged(sure))

    @property
    def is_interrupted(self) -> bool:
        return self.failure is not None and self.failure.cause is Cause.INTERRUPT

    def with_notes(self, *notes: str) -> "Verdict":
        return dataclasses.replace(self, notes=(*self.notes, *map(Note, notes)))


def decide(reported: Reported) -> Verdict:
    ending = reported.failure and _ending(reported.failure, reported.error)
    doubt = _doubt_in(reported)
    reported = reported if doubt else _with_the_crash(reported)
    failure, coverage = reported.failure, reported.coverage
    if coverage.stopped and failure and failure.is_consequence:
        failure = None  # the other ranks have missed the one that we stopped
    findings = reported.findings
    if (coverage.stopped or failure) and not (failure and failure.is_consequence):
        # A rank has gone for a reason of its own, so those that wait for it are not at fault.
        findings = tuple(finding for finding in findings if finding.operation != RANK_GONE)
    report, ignored = _merged(findings), _merged(reported.ignored).findings
    has_run = any(f.kind not in (Kind.MEMORY, Kind.LEARNING) for f in (*findings, *ignored))
    if failure is None and not (has_run or coverage.used_device or coverage.saved):
        failure = Failure(Cause.ENVIRONMENT, _NOTHING_RAN)
    failure = failure and _in_the_light_of(report.findings, failure)
    if doubt and failure and failure.cause is not Cause.FAULT:
        doubt = dataclasses.replace(doubt, raised=reported.effects.explain(failure) or failure)
        failure = doubt.failure
    else:
        doubt, failure = None, reported.effects.explain(failure)
    notes = [note._replace(time=0) for note in reported.notes]  # so that two runs' are equal
    if ignored:
        notes.append(Note(f"{counted(len(ignored), 'finding')} ignored by a comment"))
    if coverage.checkpoint_bytes:
        notes.append(Note(_on_the_disk(coverage), is_a_detail=coverage.checkpoint_bytes < GIB))
    stand_ins = tuple(dict.fromkeys(note.stand_in for note in reported.notes if note.stand_in))
    missing = tuple(sorted({note.missing for note in reported.notes if note.missing}))
    return Verdict(
        report,
        failure,
        coverage,
        tuple(notes),
        stand_ins,
        effects=reported.effects,
        memory=reported.memory,
        last_lines=reported.last_lines,
        not_installed=missing,
        branches=reported.branches,
        ending=ending,
        doubt=doubt,
        passed=reported.passed,
    )


def _merged(findings: Iterable[Finding]) -> Report:
    """Where one rank has found the row behind a fault, the others' findings join its own."""
    findings, report = list(findings), Report()
    if any(finding.operation == NOT_FINITE for finding in findings):
        # The rank on which a NaN began has named its line, and the others only received it.
        findings = [finding for finding in findings if finding.operation != UNTRACED]
    with_a_row = {finding._line_key: finding for finding in findings if finding.subject}
    for finding in findings:
        known = finding if finding.subject else with_a_row.get(finding._line_key, finding)
        words = {name: getattr(known, name) for name in ("subject", "problem", "fix")}
        report._add(dataclasses.replace(finding, **words))
    return report


def _in_the_light_of(findings: list[Finding], failure: Failure) -> Failure:
    """Returns the failure to report, given what the findings already explain."""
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


def _ending(failure: Failure, error: Error | None) -> object:
    if error is None:
        return failure.cause, failure.status
    return error.finding._line_key, error.finding.problem.partition(":")[0]


def _doubt_in(reported: Reported) -> Unsettled | None:
    """None if the job has not failed, or if nothing that we did can be the cause."""
    failure, error = reported.failure, reported.error
    if failure is None or reported.is_error_ignored or not (error or failure.cause is Cause.EXIT):
        return None
    departures = list(reported.departures)
    if reported.effects.may_have_caused(failure) and error and error.may_be_a_crash:
        departures.append(Departed(0, 0, Departure.CONTAINMENT, "contained its effects"))
    if error:
        # A cut that is no suspect still counts, since a rerun that keeps it may skip the place.
        departures = [each for each in departures if each.kind in error.suspects.union(CUTS)]
    doubt = Unsettled(failure, error, tuple(departures))
    return doubt if doubt.suspects else None


def _with_the_crash(reported: Reported) -> Reported:
    failure, error = reported.failure, reported.error
    if failure is None or error is None or not error.may_be_a_crash:
        return reported
    if reported.is_error_ignored:
        return dataclasses.replace(reported, ignored=(*reported.ignored, error.finding))
    findings = (*reported.findings, error.finding)
    return dataclasses.replace(reported, failure=_failure_at(error, failure), findings=findings)


def _failure_at(error: Error, raised: Failure) -> Failure:
    """Returns the failure to report once an error has become a finding."""
    is_silent = error.finding.outcome is Outcome.SILENT
    words = "no error after it is shown" if is_silent else "the run stopped at a crash"
    return Failure(Cause.FAULT, f"{words}, so there may be more", raised.details)


def _on_the_disk(ran: Coverage) -> str:
    words = f"a checkpoint takes {in_gib(ran.checkpoint_bytes)}"
    if not ran.checkpoints_kept:
        return f"{words}, and every one is kept"
    total = in_gib(ran.checkpoint_bytes * ran.checkpoints_kept)
    return f"{words}, and the disk holds up to {ran.checkpoints_kept:,} at once: {total}"


def joined(first: Verdict, other: Verdict) -> Verdict:
    """Returns `first`, with the findings and effects that only the other run has seen."""
    known = {finding._line_key for finding in first.report.findings}
    more = (finding for finding in other.report.findings if finding._line_key not in known)
    return dataclasses.replace(
        first,
        report=_merged([*first.report.findings, *more]),
        stand_ins=tuple(dict.fromkeys((*other.stand_ins, *first.stand_ins))),
        effects=first.effects.joined(other.effects),
        not_installed=tuple(sorted({*first.not_installed, *other.not_installed})),
        branches=Branches.of_all([first.branches, other.branches]),
    )


def of_both_runs(shrunk: Verdict, full_size: Verdict) -> Verdict:
    """Joins the two runs of --gpu. Where both have found a fault, the one with values counts."""
    steps = max(shrunk.coverage.steps, full_size.coverage.steps)
    planned = full_size.coverage.planned_steps or shrunk.coverage.planned_steps
    at_full_size = full_size.failure and full_size.failure.reworded("at full size, {}")
    disk = {name: getattr(full_size.coverage, name) for name in _DISK}
    both = dataclasses.replace(
        joined(shrunk, full_size),
        failure=shrunk.failure or at_full_size,
        doubt=shrunk.doubt if shrunk.failure else full_size.doubt,
        coverage=dataclasses.replace(shrunk.coverage, steps=steps, planned_steps=planned, **disk),
        notes=tuple(dict.fromkeys((*full_size.notes, *shrunk.notes))),
        memory=full_size.memory,
        last_lines=(shrunk if shrunk.failure else full_size).last_lines,
    )
    doubt, other = shrunk.doubt, full_size.doubt
    # One run has the real values and the other the real sizes, so neither change is the cause.
    is_in_both = doubt and other and full_size.has(doubt) and not doubt.suspects & other.suspects
    if is_in_both and doubt and doubt.error and doubt.error.may_be_a_crash:
        return both.with_the_crash(doubt.raised, doubt.error)
    return both
