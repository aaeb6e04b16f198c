"""Runs the rules of learning on one call of `train()`, for `SanityCheckCallback`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trainer_plugins._core import peers
from trainer_plugins._core.findings.finding import Finding
from trainer_plugins._core.findings.report import Report
from trainer_plugins._core.findings.site import Site, is_ignored
from trainer_plugins._core.foreign import Trainer
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import rank

from .files import Files
from .monitor import WINDOW, Monitor
from .rule import Context

_logger = logging.getLogger("trainer_plugins")
# How long a rank waits for the others, which may be saving. Both are below NCCL's timeout. The
# first wait is short, because a script may have given the callback to one rank alone.
_FIRST_WAIT_SECONDS, _WAIT_SECONDS = 30, 300


class _StepReport(NamedTuple):
    """What one rank has found in a step, or what all ranks have found together."""

    findings: list[Finding]
    outcomes: list[str]
    errors: list[str]  # our own
    may_stop: bool


def _combined(parts: list[_StepReport]) -> _StepReport:
    report = Report()
    for finding in (finding for part in parts for finding in part.findings):
        report._add(finding)
    outcomes = list(dict.fromkeys(outcome for part in parts for outcome in part.outcomes))
    errors = [error for part in parts for error in part.errors]
    return _StepReport(report.findings, outcomes, errors[:1], all(part.may_stop for part in parts))


class RealRun(Context):
    """Between two steps of the window the ranks share their news, and so all act alike.

    No error of ours leaves this class. It is news like any other, and ends the tests on all ranks.
    """

    def __init__(self, find_the_trainer: Callable[[], Trainer], report: Report) -> None:
        self._report, self._patches = report, Patches()
        self._news = _StepReport([], [], [], may_stop=True)
        self._found: list[Finding] = []  # in this run, by any rank
        self._steps, self.has_stepped = 0, False
        self._checkpoint: Path | None = None  # the first, until it has been looked at
        self._monitor: Monitor | None = None
        self._key, self._is_looking, self._wants_a_save = "", True, True
        try:
            self._key = peers.new_key("sanity")
            self._trainer = find_the_trainer()
            if self._trainer is None:
                self._news.errors.append("it needs a Trainer with a training_step")
            else:
                self._monitor = Monitor(self, self._key, self._trainer)
                self._monitor.follow_trainer(self._patches)
        except Exception as error:
            self.fail(error)

    def planned_steps(self) -> int:
        return self._trainer.state.max_steps

    def report(self, finding: Finding) -> None:
        if not is_ignored(finding):
            self._news.findings.append(finding)

    def confirm(self, finding: Finding, outcome: str) -> None:
        if not is_ignored(finding):
            self._news.outcomes.append(outcome)

    def note(self, message: str) -> None:
        if rank() == 0:
            _logger.warning("%s", message)

    def fail(self, error: Exception) -> None:
        _logger.debug("SanityCheckCallback has failed", exc_info=error)
        self._news.errors.append(f"it met an error of its own, {error!r}. Please report that")

    def on_save(self, checkpoint: Path) -> None:
        """The checkpoint is looked at later, since another callback may add to it."""
        if self._wants_a_save:
            self._checkpoint, self._wants_a_save = checkpoint, False

    def review(self, *, may_stop: bool, is_over: bool = False) -> str | None:
        """Judges the last step and the first save. Returns the words to stop with, if any."""
        try:
            is_due = self._is_looking and (self.has_stepped or is_over)
            harm = self._review_the_step(may_stop, is_over) if is_due else None
            if self._checkpoint is not None and harm is None:
                self._review_the_checkpoint(self._checkpoint)
        except Exception as error:  # The other ranks stand down when they miss this one.
            self.fail(error)
            self._stand_down(self._news.errors[-1], is_known_to_all=False)
            return None
        return harm

    def _review_the_step(self, may_stop: bool, is_over: bool) -> str | None:
        self._steps += 1
        is_last = is_over or self._steps == WINDOW
        if self._monitor is not None and self.has_stepped:
            self._monitor.end_step()
        if self._monitor is not None and is_last:
            self._monitor.finish()
        self.has_stepped = False
        own, self._news = (
            self._news._replace(may_stop=may_stop),
            _StepReport([], [], [], may_stop=True),
        )
        seconds = _FIRST_WAIT_SECONDS if self._steps == 1 else _WAIT_SECONDS
        news = peers.agree(f"{self._key}/{self._steps}", own, _combined, seconds)
        if is_last:
            self.stop_looking()
        if news is None:
            reason = f"not every rank has answered within {seconds} s. Give it to all ranks"
            self._stand_down(reason, is_known_to_all=False)
            return None
        if news.errors:
            self._stand_down(news.errors[0], is_known_to_all=True)
            return None
        self._found += map(self._report._add, news.findings)
        harm = f"This run cannot learn: {', and '.join(news.outcomes)}." if news.outcomes else None
        if harm and news.may_stop:
            return "\n".join([harm, *map(str, self._found)])
        for words in filter(None, [harm, *news.findings]):
            self.note(str(words))
        return None

    def _review_the_checkpoint(self, folder: Path) -> None:
        """Only a rank that saves comes here, so it tells no other."""
        self._checkpoint = None
        if self._monitor is None or not any(folder.rglob("adapter_model.*")):
            return
        files = self._monitor[Files]
        files.on_adapter_saved(self._trainer.model, Site.of_caller())
        for path in folder.rglob("*"):
            files.on_file(path)
        files.judge_saves(f"no file of {folder.name}")
        while self._news.findings:
            _logger.warning("%s", self._report._add(self._news.findings.pop()))

    def _stand_down(self, reason: str, *, is_known_to_all: bool) -> None:
        if rank() == 0 or not is_known_to_all:
            _logger.warning("SanityCheckCallback is off for the rest of this run: %s", reason)
        self._monitor, self._checkpoint = None, None
        self.stop_looking()

    def stop_looking(self) -> None:
        self._is_looking = False
        self._patches.undo()
