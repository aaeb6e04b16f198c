"""Reads what the processes of one run have reported."""

import dataclasses
import time

from trainer_plugins._core.findings.finding import Finding
from trainer_plugins._core.findings.site import is_ignored
from trainer_plugins._core.notes import Note

from ...failures import Cause, Failure
from ...folder import RunFolder
from ...launch.member import notes_in
from ...sandbox.effects import Effects
from ..measurement import Measurement
from ..messages import (
    CUTS,
    Branches,
    Coverage,
    Departed,
    Departure,
    Error,
    Found,
    Passed,
    Place,
    Waiting,
)

_WAIT_SECONDS = 8  # for ranks that all wait


@dataclasses.dataclass(frozen=True)
class Reported:
    """`ignored` holds the findings that a comment accepts, and `findings` the others."""

    failure: Failure | None = None
    findings: tuple[Finding, ...] = ()
    ignored: tuple[Finding, ...] = ()
    coverage: Coverage = dataclasses.field(default_factory=Coverage)
    notes: tuple[Note, ...] = ()
    effects: Effects = dataclasses.field(default_factory=Effects)
    memory: Measurement | None = None
    last_lines: str = ""  # of the job's output, if it was not shown
    error: Error | None = None
    is_error_ignored: bool = False
    departures: tuple[Departed, ...] = ()  # those before the failure
    passed: frozenset[int] = frozenset()
    branches: Branches = dataclasses.field(default_factory=lambda: Branches.of_all([]))


def gather(folder: RunFolder, failure: Failure | None, deadlock: list[Finding]) -> Reported:
    memory = Measurement.of_all(folder.read(Measurement))
    coverage = Coverage.of_all(folder.read(Coverage))
    error = next((e for e in folder.read(Error) if failure and e.time == failure.time), None)
    if deadlock and coverage.is_apart:  # With no place, only a run that ends well clears it.
        failure = Failure(Cause.ERROR, deadlock[0].problem)
        error, deadlock = Error(failure.time, deadlock[0], Place(), frozenset(CUTS), True), []
    findings = [*findings_in(folder), *deadlock]
    if memory and memory.finding:
        findings.append(memory.finding)
    notes = notes_in(folder)
    skipped = [
        Departed(n.time, 0, Departure.SKIPPED_LINE, n.departure) for n in notes if n.departure
    ]
    made = *folder.read(Departed), *skipped
    departures = (each for each in made if failure and each.time <= failure.time)
    return Reported(
        failure,
        tuple(finding for finding in findings if not is_ignored(finding)),
        tuple(filter(is_ignored, findings)),
        coverage,
        tuple(notes),
        Effects.of(folder),
        memory,
        folder.last_lines(),
        error,
        bool(error and is_ignored(error.finding)),
        tuple(sorted(departures, key=lambda each: each.time)),
        frozenset(passed.place for passed in folder.read(Passed)),
        Branches.of_all(folder.read(Branches)),
    )


def findings_in(folder: RunFolder) -> list[Finding]:
    return [found.finding for found in sorted(folder.read(Found), key=lambda found: found.order)]


def deadlock_in(folder: RunFolder) -> list[Finding]:
    """A finding for each rank, if all have waited for a while, as they do in different groups."""
    waits = [wait for wait in folder.read(Waiting) if time.time() - wait.since > _WAIT_SECONDS]
    stuck = {wait.finding.ranks[0]: wait.finding for wait in waits}
    if not stuck or len(stuck) < waits[0].ranks:
        return []
    places = (f"rank {n} is in {f.operation}() at {f._place}" for n, f in sorted(stuck.items()))
    problem = f"the ranks wait for each other, so NCCL would hang: {', '.join(places)}"
    return [dataclasses.replace(finding, problem=problem) for finding in stuck.values()]
