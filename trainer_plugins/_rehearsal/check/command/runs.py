"""Makes the runs of a check: one, or under `--gpu` one at full size and one shrunk, and reruns."""

import functools
import math
import os
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from trainer_plugins._core.findings.finding import UNTRACED, Finding
from trainer_plugins._core.patching import Patches

from ...failures import Cause, Failure, JobError
from ...folder import RunFolder
from ...launch.cleanup import workspace
from ...launch.command_line import CommandLine
from ...launch.launchers import MAX_RANKS
from ...launch.member import Member
from ...launch.processes import Output, cpu_seconds_in, launch
from ...sandbox.permissions import Permissions
from ..job.process import join
from ..messages import (
    CUTS,
    DEFAULT_DEVICES,
    STEPS_FOR_MEMORY,
    Coverage,
    Departure,
    Numbers,
    Rerun,
    Settings,
    Spared,
)
from .gathering import deadlock_in, gather
from .resuming import FirstCheckpoint, marked_as_second, of_both_launches
from .screen import Screen
from .settling import settle
from .verdict import Verdict, decide, joined, of_both_runs

_SLOWER_THAN_A_LAPTOP = 3  # times, as this machine may be
_CONCLUSIVE = (Cause.FAULT, Cause.DEPARTURE, Cause.INTERRUPT)  # The run had its time and memory.
_NOT_SHRUNK = (
    "the model is not one of transformers', so it cannot be shrunk. Faults were looked for at "
    "full size alone, which misses those that depend on values or on a second rank"
)
_NO_CHECKPOINT = (
    "--resume made no second launch: after its first step, the job saved nothing through torch or "
    "safetensors"
)
# What a shrunk run may get back, in this order: its setting, its name, and the note if it does.
_REAL_SIZES = {
    Departure.WIDTH: (
        "keep_width",
        "the real width",
        "the job failed in a narrow model, so this verdict is of one with the real width. "
        "--keep-width starts there",
    ),
    Departure.BATCH: (
        "keeps_batches",
        "the real batch size",
        "the job failed with capped batches, so this verdict is of its real batch size",
    ),
}
_NOTHING_TO_SHRINK = (
    "--shrink found no model to shrink. It takes those of transformers that come from "
    "from_pretrained(), or from a config with a width over 256"
)


@dataclass(frozen=True)
class Check:
    """Runs one command line as often as it takes to reach a verdict.

    The calls nest. `run` makes one or two searches for faults. A search runs the job, and runs it
    again to settle an error or to trace a NaN. Under --resume, each such run is two launches.
    """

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
            settings = replace(self.settings, keeps_numbers=True, drafts=drafts)
            command = self.command.edited(contents)
            return replace(self, command=command, settings=settings).run()

    def run(self) -> Verdict:
        with workspace() as root:
            if self.settings.card is None:
                verdict = self._look_for_faults(root, self.settings, self.screen.output)
                has_begun = verdict.coverage.used_device or not verdict.failure
                if self.settings.shrink and has_begun and not verdict.coverage.shrunk:
                    return verdict.with_notes(_NOTHING_TO_SHRINK)
                return verdict
            full_size = self.measure(root)
            if full_size.is_interrupted:
                return full_size
            memory = full_size.memory
            if memory and not (memory.can_be_shrunk or memory.is_affordable):
                return full_size.with_notes(_NOT_SHRUNK)
            self.screen.announce("running shrunk, for faults")
            ranks = self.settings.ranks
            ranks = ranks if (ranks or 0) <= MAX_RANKS else DEFAULT_DEVICES
            is_small = memory is not None and memory.is_affordable
            shrinks_all = self.settings.shrink or not is_small
            settings = replace(
                self.settings, shrink=True, ranks=ranks, shrinks_own_configs=shrinks_all
            )
            # Standard output then has the script's own figures once, and at full size.
            output = Output.HIDDEN if self.screen.output is Output.HIDDEN else Output.ON_STDERR
            shrunk = self._look_for_faults(root, settings, output, full_size.report.findings)
            return of_both_runs(shrunk, full_size)

    def _look_for_faults(
        self, root: Path, settings: Settings, output: Output, known: Iterable[Finding] = ()
    ) -> Verdict:
        """Runs the job, and again if its ranks lose step or it may count on a real size."""
        keys = {finding._key for finding in known}
        verdict = self._run_deep_enough(root, settings, output, keys, math.inf)
        seconds, notes = settings.settle_seconds, []
        for kind, (setting, size, note) in _REAL_SIZES.items():
            doubt = verdict.doubt
            if not (doubt and kind in doubt.suspects and doubt.kinds.isdisjoint(CUTS) and seconds):
                continue
            self.screen.announce(f"running shrunk again, at {size}")
            larger = replace(settings, **{setting: True})  # type: ignore[arg-type]
            again = self._run_deep_enough(root, larger, output, keys, seconds)
            if again.failure and again.failure.cause not in _CONCLUSIVE:
                notes.append(f"at {size}, {again.failure.message}")
            else:
                verdict, settings = joined(again, verdict), larger
                notes.append(note)
        # Ranks that each begin a new epoch by themselves are in different ones, and cannot jump.
        if verdict.coverage.is_uneven and verdict.coverage.stopped and not verdict.failure:
            self.screen.announce("running again, with the ranks' loaders equally long")
            settings = replace(settings, evens_loaders=True)
            verdict = joined(self._run_deep_enough(root, settings, output, keys, math.inf), verdict)
        return self._settle(verdict, root, settings, output).with_notes(*notes)

    def _run_deep_enough(
        self,
        root: Path,
        settings: Settings,
        output: Output,
        keys: Container[object],
        seconds: float,
    ) -> Verdict:
        """A shrunk model first has few layers. A new fault counts once it shows with all."""
        shallow = replace(settings, is_shallow=settings.shrink)
        verdict = self._run_traced(root, shallow, output, seconds)
        is_news = any(not f.repaired and f._key not in keys for f in verdict.report.findings)
        cause = verdict.failure and verdict.failure.cause
        is_final = cause in (Cause.INTERRUPT, Cause.TIMEOUT, Cause.SIMULATOR, Cause.MEMORY)
        if verdict.coverage.is_shallow and (is_news or cause) and not is_final:
            self.screen.announce("running shrunk again, with every layer")
            verdict = self._run_traced(root, settings, output, seconds - verdict.cpu_seconds)
        return verdict

    def measure(self, root: Path) -> Verdict:
        """The full-size run."""
        self.screen.announce(
            "running at full size, for memory; losses and other values mean nothing"
        )
        steps = max(self.settings.steps, STEPS_FOR_MEMORY)
        # The values are made up, so a rerun with more steps would settle nothing.
        settings = replace(
            self.settings, is_full_size=True, shrink=False, steps=steps, settle_seconds=0
        )
        return self._look_for_faults(root, settings, self.screen.output)

    def _settle(self, first: Verdict, root: Path, settings: Settings, output: Output) -> Verdict:
        def run_again(rerun: Rerun, seconds: float, words: str) -> Verdict:
            self.screen.announce(f"running again {words}, to see whether an error is the job's")
            return self._run_traced(root, replace(settings, rerun=rerun), output, seconds)

        # Cutting a slow evaluation must not cost a verdict that waiting for it would have given.
        could_wait = first.spared_seconds < self.timeout
        more = _SLOWER_THAN_A_LAPTOP * first.spared_seconds if could_wait else 0
        settled = settle(first, run_again, settings.settle_seconds + more)
        return replace(settled, numbers=first.numbers)

    def _run_traced(
        self, root: Path, settings: Settings, output: Output, seconds: float
    ) -> Verdict:
        verdict = self._run_once(root, settings, output, seconds)
        if verdict.is_interrupted or all(f.operation != UNTRACED for f in verdict.report.findings):
            return verdict
        self.screen.announce("running again, to find the operation that makes a NaN")
        traced = self._run_once(root, replace(settings, traces_nans=True), output, seconds)
        return traced if traced.is_interrupted else joined(verdict, traced)

    def _run_once(self, root: Path, settings: Settings, output: Output, seconds: float) -> Verdict:
        """Under --resume a run is two launches, which share `seconds` of CPU time."""
        folder = RunFolder.create(root)
        if not settings.resumes:
            return self._launch(folder, settings, output, seconds)
        checkpoint, places = FirstCheckpoint(folder), settings.rerun.places
        is_for_the_second = bool(places) and all(place.is_relaunched for place in places)

        def has_done_its_part() -> bool:
            checkpoint.copy_if_paused()
            is_enough = checkpoint.is_final or not any(p.needs_an_optimizer for p in places)
            return is_for_the_second and checkpoint.files is not None and is_enough

        first = self._launch(folder, settings, output, seconds, has_done_its_part)
        if first.failure or (first.memory and not first.memory.fits):
            return first
        try:
            checkpoint.copy_at_the_end()
            if checkpoint.files is None:
                return first.with_notes(_NO_CHECKPOINT)
            folder = checkpoint.folder_for_the_second_launch()
        except JobError as error:
            return replace(first, failure=error.failure)
        self.screen.announce("launching again, on the files of the first checkpoint")
        settings = replace(settings, earlier_files=checkpoint.files.files)
        second = self._launch(folder, settings, output, seconds - first.cpu_seconds)
        second = checkpoint.noted_in(second)
        return of_both_launches(
            first.with_its_sure_findings() if is_for_the_second else first, second
        )

    def _launch(
        self,
        folder: RunFolder,
        settings: Settings,
        output: Output,
        seconds: float,
        is_done: Callable[[], bool] = bool,
    ) -> Verdict:
        """The job is ended once it has used `seconds` of CPU time, or `is_done()`."""
        devices = settings.devices or DEFAULT_DEVICES
        member = Member(folder, settings.ranks, devices, plays_all_ranks=settings.is_full_size)
        deadlock: list[Finding] = []
        used: dict[int, float] = {}

        def is_over() -> bool:
            self.screen.show_progress(folder, coverage := Coverage.of_all(folder.read(Coverage)))
            deadlock[:] = deadlock_in(folder)
            used.update(cpu_seconds_in(folder) if seconds < math.inf else {})
            return is_done() or bool(deadlock) or coverage.stopped or sum(used.values()) > seconds

        words = self.command.words(folder, settings.ranks)
        start = functools.partial(join, settings, member)
        failure = launch(words, start, folder, self.permissions, self.timeout, output, is_over)
        self.screen.clear()
        if deadlock:
            failure = Failure(Cause.FAULT, "the run was ended there")
        elif failure and failure.cause is Cause.MEMORY and not (settings.shrink or settings.card):
            failure = failure.reworded("{}, or make the job small with --shrink or --gpu NAME")
        elif failure is None and sum(used.values()) > seconds:
            failure = Failure(Cause.TIMEOUT, "the time for reruns was up")
        samples = {key: s for part in folder.read(Numbers) for key, s in part.samples.items()}
        reported = gather(folder, failure, deadlock)
        verdict = decide(marked_as_second(reported) if settings.earlier_files else reported)
        return replace(
            verdict,
            numbers=Numbers(samples),
            cpu_seconds=sum(used.values()),
            spared_seconds=sum(part.seconds for part in folder.read(Spared)),
        )
