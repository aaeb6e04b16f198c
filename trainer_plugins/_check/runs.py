"""The runs of a check: one, or under `--gpu` one at full size and one shrunk."""

import dataclasses
import sys
from pathlib import Path

from .._base.notes import say_no_more
from .._launch.command_line import CommandLine
from .._launch.containment.overlay import describe_diverted, hide_new_files
from .._launch.keeper import workspace
from .._launch.launchers import MOST_RANKS
from .._launch.processes import INTERRUPTED, output_to_stderr
from .job import DEFAULT_DEVICES, Settings
from .sizing.measurement import stored_measurement
from .verdict import Verdict, is_ignored, run_job

# The first makes the optimizer's state, and the others have the longest rows in two ways.
_STEPS_AT_FULL_SIZE = 3
_NOT_SHRUNK = (
    "the model is not from from_pretrained(), so it cannot be shrunk. Faults were looked for at "
    "full size alone, which misses those that depend on values or on a second rank"
)


def check(command: CommandLine, settings: Settings, *, timeout: float) -> Verdict:
    with workspace() as root:
        if settings.card is None:
            return run_job(command, settings, root / "check", timeout)
        _announce("running at full size, for memory; losses and other values mean nothing")
        verdict = measure(command, settings, root / "full-size", timeout)
        if verdict.failure and verdict.failure.message == INTERRUPTED:
            return verdict
        if verdict.memory and not verdict.memory.can_be_shrunk:
            verdict.late_notes.append(_NOT_SHRUNK)
        else:
            _announce("running shrunk, for faults")
            hide_new_files(root / "full-size", root / "shrunk")
            say_no_more(root / "full-size", root / "shrunk")
            with output_to_stderr():  # so that the script's own figures there are the real ones
                shrunk = run_job(command, _shrunk(settings), root / "shrunk", timeout)
            verdict = _merged(shrunk, verdict)
        if verdict.failure and verdict.memory and verdict.memory.finding in verdict.report.findings:
            verdict.failure.is_finding = True  # it does not fit, whatever else has gone wrong
        return verdict


def measure(command: CommandLine, settings: Settings, directory: Path, timeout: float) -> Verdict:
    """The full-size run."""
    steps = max(settings.steps, _STEPS_AT_FULL_SIZE)
    settings = dataclasses.replace(settings, is_full_size=True, shrink=False, steps=steps)
    verdict = run_job(command, settings, directory, timeout)
    verdict.memory = stored_measurement(directory)
    finding = verdict.memory and verdict.memory.finding
    if finding and not is_ignored(finding):
        verdict.report._add(finding)
    return verdict


def _announce(text: str) -> None:
    print(f"trainer-plugins: {text}", file=sys.stderr, flush=True)


def _shrunk(settings: Settings) -> Settings:
    ranks = settings.ranks if (settings.ranks or 0) <= MOST_RANKS else DEFAULT_DEVICES
    return dataclasses.replace(settings, shrink=True, ranks=ranks)


def _merged(shrunk: Verdict, full_size: Verdict) -> Verdict:
    """Where both runs have a word, the one with real values counts."""
    known = {finding._key for finding in shrunk.report.findings}
    for finding in full_size.report.findings:
        if finding._key not in known:
            shrunk.report._add(finding)
    notes = [note for note in shrunk.late_notes if note != describe_diverted(shrunk.diverted)]
    shrunk.late_notes = list(dict.fromkeys([*full_size.late_notes, *notes]))
    shrunk.memory, shrunk.diverted = full_size.memory, full_size.diverted
    shrunk.coverage.steps = max(shrunk.coverage.steps, full_size.coverage.steps)
    if shrunk.failure is None and (failure := full_size.failure):
        shrunk.failure = dataclasses.replace(failure, message=f"at full size, {failure.message}")
    return shrunk
