"""The runs of a check: one, or under `--gpu` one at full size and one shrunk."""

import dataclasses
import functools
from pathlib import Path

from ..._findings.finding import Finding
from ..._launch.command_line import CommandLine
from ..._launch.containment.permissions import Permissions
from ..._launch.failures import Cause, Failure
from ..._launch.folder import RunFolder
from ..._launch.keeper import workspace
from ..._launch.launchers import MOST_RANKS
from ..._launch.member import Member
from ..._launch.processes import Output, launch
from ..job.process import join
from ..messages import DEFAULT_DEVICES, Coverage, Settings
from .gathering import deadlock_in, gather
from .screen import Screen
from .verdict import Verdict, decide, of_both_runs

_STEPS_AT_FULL_SIZE = 2  # the first makes the optimizer's state
_NOT_SHRUNK = (
    "the model is not from from_pretrained(), so it cannot be shrunk. Faults were looked for at "
    "full size alone, which misses those that depend on values or on a second rank"
)


@dataclasses.dataclass(frozen=True)
class Check:
    command: CommandLine
    settings: Settings
    permissions: Permissions
    timeout: float
    screen: Screen

    def run(self) -> Verdict:
        with workspace() as root:
            if self.settings.card is None:
                return self._run_once(root, self.settings, self.screen.output)
            full_size = self.measure(root)
            if full_size.is_interrupted:
                return full_size
            if full_size.memory and not full_size.memory.can_be_shrunk:
                return full_size.with_notes(_NOT_SHRUNK)
            self.screen.announce("running shrunk, for faults")
            ranks = self.settings.ranks
            ranks = ranks if (ranks or 0) <= MOST_RANKS else DEFAULT_DEVICES
            settings = dataclasses.replace(self.settings, shrink=True, ranks=ranks)
            # Standard output then has the script's own figures once, and at full size.
            output = Output.HIDDEN if self.screen.output is Output.HIDDEN else Output.ON_STDERR
            return of_both_runs(self._run_once(root, settings, output), full_size)

    def measure(self, root: Path) -> Verdict:
        """The full-size run."""
        self.screen.announce(
            "running at full size, for memory; losses and other values mean nothing"
        )
        steps = max(self.settings.steps, _STEPS_AT_FULL_SIZE)
        settings = dataclasses.replace(self.settings, is_full_size=True, shrink=False, steps=steps)
        return self._run_once(root, settings, self.screen.output)

    def _run_once(self, root: Path, settings: Settings, output: Output) -> Verdict:
        folder, devices = RunFolder.create(root), settings.devices or DEFAULT_DEVICES
        member = Member(folder, settings.ranks, devices, plays_all_ranks=settings.is_full_size)
        deadlock: list[Finding] = []

        def is_over() -> bool:
            self.screen.show_progress(folder, coverage := Coverage.of_all(folder.read(Coverage)))
            deadlock[:] = deadlock_in(folder)
            return bool(deadlock) or coverage.stopped

        words = self.command.words(folder, settings.ranks)
        start = functools.partial(join, settings, member)
        failure = launch(words, start, folder, self.permissions, self.timeout, output, is_over)
        self.screen.clear()
        if deadlock:
            failure = Failure(Cause.FAULT, "the run was ended there")
        reported = gather(folder, failure, deadlock)
        departure = reported.autopsy and reported.autopsy.departure
        if departure and departure.is_avoidable and not settings.is_gentle:
            self.screen.announce(f"running again with fewer cuts: of an error, {departure.reason}")
            gentle = self._run_once(root, dataclasses.replace(settings, is_gentle=True), output)
            return gentle.with_notes(
                "a second run skipped no steps, so later ones were not reached"
            )
        return decide(reported)
