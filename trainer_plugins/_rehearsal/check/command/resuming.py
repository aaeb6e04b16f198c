"""Copies the files of the first checkpoint for --resume, and joins both launches' verdicts."""

import dataclasses
import time

from trainer_plugins._core.findings.finding import Finding

from ...folder import RunFolder
from ...sandbox.permissions import Guard
from ..messages import Departed, Numbers, Paused, Saved
from .gathering import Reported
from .verdict import Verdict, joined

_WAIT_SECONDS = 10  # for the other ranks to pause, which separate copies of a job never do
_IN_THE_SECOND = "in the second launch, "


class FirstCheckpoint:
    """Watches the first launch. `files` then holds what that had changed when it had saved.

    `is_final` says that no better checkpoint can come.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.files: RunFolder | None = None
        self.is_final = False
        self._departures: list[Departed] = []

    def copy_if_paused(self) -> None:
        paused = self._folder.read(Paused)
        is_late = any(time.time() > each.since + _WAIT_SECONDS for each in paused)
        if paused and (len(paused) >= paused[0].ranks or is_late):
            self._copy()
            self.is_final = paused[0].is_final
            for each in paused:
                self._folder.withdraw(Paused, each.process)

    def copy_at_the_end(self) -> None:
        """No step has followed the job's first checkpoint."""
        saves = self._folder.read(Saved)
        is_better = not self.is_final and any(save.has_an_optimizer for save in saves)
        if saves and (self.files is None or is_better):
            self._copy()
            self.is_final = is_better

    def noted_in(self, second: Verdict) -> Verdict:
        """A rerun for the second launch's error then knows at which checkpoint it may stop."""
        if not (second.doubt and (error := second.doubt.error)):
            return second
        error = error._replace(place=error.place._replace(needs_an_optimizer=self.is_final))
        return dataclasses.replace(second, doubt=dataclasses.replace(second.doubt, error=error))

    def _copy(self) -> None:
        self.files, self._departures = self._folder.copy(), self._folder.read(Departed)

    def folder_for_the_second_launch(self) -> RunFolder:
        """It inherits the departures, since a shorter run writes another checkpoint."""
        assert self.files is not None
        folder = self.files.copy()
        folder.post(self._folder.get(Guard))
        for departure in self._departures:
            folder.post(departure, departure.kind)
        return folder


def marked_as_second(reported: Reported) -> Reported:
    def marked(finding: Finding) -> Finding:
        return dataclasses.replace(finding, problem=_IN_THE_SECOND + finding.problem)

    error, failure = reported.error, reported.failure
    return dataclasses.replace(
        reported,
        findings=tuple(map(marked, reported.findings)),
        error=error and error._replace(finding=marked(error.finding)),
        failure=failure and failure.reworded(_IN_THE_SECOND + "{}"),
        # A launch that finds itself finished may well leave the device unused.
        coverage=dataclasses.replace(reported.coverage, used_device=True),
    )


def of_both_launches(first: Verdict, second: Verdict) -> Verdict:
    """The coverage is the first launch's, and the ending the second's."""
    both = joined(first, second)
    measured = [each.memory for each in (first, second) if each.memory]
    again = {(*key[:2], f"{key[2]} again"): value for key, value in second.numbers.samples.items()}
    coverage = dataclasses.replace(first.coverage, resumed=second.coverage.resumed, relaunched=True)
    both = dataclasses.replace(
        second,
        report=both.report,
        coverage=coverage,
        notes=tuple(dict.fromkeys((*first.notes, *second.notes))),
        stand_ins=both.stand_ins,
        effects=both.effects,
        memory=max(measured, key=lambda memory: memory.needed_bytes, default=None),
        not_installed=both.not_installed,
        numbers=Numbers(first.numbers.samples | again),
        branches=both.branches,
        passed=first.passed | second.passed,
        cpu_seconds=first.cpu_seconds + second.cpu_seconds,
        spared_seconds=first.spared_seconds + second.spared_seconds,
    )
    if second.failure is None and not second.coverage.all_steps:
        return both.with_notes("the second launch finds itself finished, and takes no step")
    if second.failure is None and not second.coverage.resumed:
        return both.with_notes(
            "the second launch starts from nothing, although the first has saved a checkpoint. "
            "If the job resumes only when it is told to, add that argument to the command"
        )
    return both
