"""The runs of a check: one, or under `--gpu` one at full size and one shrunk."""

import dataclasses
import functools
import os
from pathlib import Path

from ..._base.patching import Patches
from ..._findings.finding import NOT_FINITE, UNTRACED, Finding
from ..._launch.command_line import CommandLine
from ..._launch.containment.permissions import Permissions
from ..._launch.failures import Cause, Failure
from ..._launch.folder import RunFolder
from ..._launch.keeper import workspace
from ..._launch.launchers import MOST_RANKS
from ..._launch.member import Member
from ..._launch.processes import Output, launch
from ..job.process import join
from ..messages import DEFAULT_DEVICES, STEPS_FOR_MEMORY, Coverage, Numbers, Settings
from .gathering import deadlock_in, gather
from .screen import Screen
from .verdict import Verdict, decide, of_both_runs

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

    def run_edited(self, contents: dict[Path, bytes]) -> Verdict:
        """As if those files had these contents."""
        with workspace() as root, Patches() as patches:
            if "PYTHONHASHSEED" not in os.environ:  # for the same order of sets in each run
                patches.set_environment("PYTHONHASHSEED", "0")
            folder = RunFolder.create(root).path
            drafts = {path: folder / str(number) for number, path in enumerate(contents)}
            for path, draft in drafts.items():
                draft.write_bytes(contents[path])
            settings = dataclasses.replace(self.settings, keeps_numbers=True, drafts=drafts)
            command = self.command.edited(contents)
            return dataclasses.replace(self, command=command, settings=settings).run()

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
            # The full-size run has had every layer. A fault counts only once it shows with all.
            shrunk = self._run_once(root, dataclasses.replace(settings, is_shallow=True), output)
            known = {finding._key for finding in full_size.report.findings}
            is_news = shrunk.failure or any(f._key not in known for f in shrunk.report.findings)
            if is_news and shrunk.coverage.is_shallow and not shrunk.is_interrupted:
                self.screen.announce("running shrunk again, with every layer")
                shrunk = self._run_once(root, settings, output)
            return of_both_runs(shrunk, full_size)

    def measure(self, root: Path) -> Verdict:
        """The full-size run."""
        self.screen.announce(
            "running at full size, for memory; losses and other values mean nothing"
        )
        steps = max(self.settings.steps, STEPS_FOR_MEMORY)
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
        if not settings.traces_nans and any(f.operation == UNTRACED for f in reported.findings):
            self.screen.announce("running again, to find the operation that makes a NaN")
            traced = self._run_once(root, dataclasses.replace(settings, traces_nans=True), output)
            if any(finding.operation == NOT_FINITE for finding in traced.report.findings):
                return traced
        samples = {key: s for part in folder.read(Numbers) for key, s in part.samples.items()}
        return dataclasses.replace(decide(reported), numbers=Numbers(samples))
