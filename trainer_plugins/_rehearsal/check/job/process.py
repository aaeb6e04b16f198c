"""Sets up each Python process under `check`: it simulates, repairs as it goes, and reports."""

import ast
import atexit
import builtins
import functools
import gc
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from trainer_plugins._core.accelerators import hide_other_accelerators
from trainer_plugins._core.findings.ledger import AS_CUDA, Ledger
from trainer_plugins._core.findings.report import Report
from trainer_plugins._core.frames import package_of
from trainer_plugins._core.notes import note
from trainer_plugins._core.options import DevicePlacementConfig
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import REHEARSAL
from trainer_plugins._core.stand_ins import STOOD_IN_PACKAGES, StandIn
from trainer_plugins._run.every_trainer import attach_to_every_trainer

from ...cut.trainers import Progress, ShortRun
from ...failures import Failure
from ...folder import RunFolder
from ...launch import colab, loading
from ...launch.allowance import require_room
from ...launch.launchers import is_torchrun
from ...launch.member import Member
from ..messages import DEFAULT_DEVICES, Departure, Settings
from . import shrink, zero_config
from .coverage import CoverageLog
from .departures import Departures
from .endings import Endings
from .fault_log import FaultLog
from .later import checkpoints, rewriting
from .later.steering import Steering

if TYPE_CHECKING:
    from .learning import Learning
    from .loops import Loops
    from .rows.passes import Pass
    from .rows.reader import Rows
    from .sizing.growth import Growth
    from .trainers import TrainerRehearsal

# Collections of younger objects. At Python's 10, full ones take a tenth of the time of the imports.
_FULL_COLLECTION_AFTER = 200
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def join(settings: Settings, member: Member) -> None:
    """Runs before the script of each process. The rest waits for the script to import torch."""
    patches = Patches()
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_AFTER)
    hide_other_accelerators(patches)
    sys.meta_path.append(colab.Finder())
    process = CheckedProcess(settings, member.folder, stop=lambda: os._exit(0))
    member.join(patches, process.failure)
    if not is_torchrun():
        process.start(patches)
        # The simulator's kernels go with weakref's exit hook. Its first use puts that after ours.
        weakref.finalize(process, int)
        atexit.register(process.finish)
        patches.wrap(sys, "exit", functools.partial(_exit, member.folder))
        patches.wrap(os, "_exit", functools.partial(_finish_and_exit, process))  # as a fork ends


def _exit(folder: RunFolder, exit: Callable[..., None], status: object = None) -> None:
    """Hydra and its kin print an error themselves, and exit in its handler."""
    if status and isinstance(error := sys.exc_info()[1], Exception) and "torch" in sys.modules:
        sys.excepthook(type(error), error, error.__traceback__)
    elif status and package_of((caller := sys._getframe(2)).f_code.co_filename) is None:
        folder.stack(os.getpid()).write_text("".join(traceback.format_stack(caller, limit=1)))
    exit(status)


def _finish_and_exit(process: "CheckedProcess", exit: Callable[[int], None], status: int) -> None:
    try:
        process.finish()
    finally:
        exit(status)


def _unless_a_worker(step: Callable[[], None]) -> Callable[[], None]:
    """A loader's worker and a rank may both be forked. Only the rank starts to use a device."""
    from trainer_plugins.simulator._interface import has_its_own_device

    parent = os.getpid()

    def run() -> None:
        if os.getpid() == parent or has_its_own_device():
            step()

    return run


class CheckedProcess:
    """Sets up everything that `check` changes in one process, and reports when the process ends.

    The user's files are rewritten from the start. All else waits until the job imports torch, and
    `_install` lists it in order. `stop` ends a loop that would go on for ever.
    """

    def __init__(self, settings: Settings, folder: RunFolder, stop: Callable[[], None]) -> None:
        self._settings, self._folder, self._stop = settings, folder, stop
        self.log, self._coverage = FaultLog(folder), CoverageLog(folder)
        self._departures = Departures(folder, settings, self._coverage)
        self._steering = Steering(self._departures)
        self._steering.after_training.append(self._post_progress)
        self._endings = Endings(folder, self.log, self._steering)
        self._learning: Learning | None = None  # these two need torch
        self.loops: Loops | None = None
        self._may_drop_layers = settings.is_shallow
        self._at_the_end = [self.log.finish, self._post_branches]

    def rewrite(self, tree: ast.Module, file: str) -> ast.Module:
        # Under --gpu, the full-size run has had every layer.
        if self._may_drop_layers and self._settings.card is None:
            self._may_drop_layers = not shrink.may_tell_layers_apart(tree)
        constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        for text in (*sys.argv, *(each for each in constants if isinstance(each, str))):
            self._steering.named_checkpoints |= checkpoints.steps_named_in(text)
        return rewriting.rewrite(tree, file, self._departures.places_in(file))

    def _post_branches(self) -> None:
        self._folder.post(self._steering.branches, os.getpid())

    def _post_progress(self) -> None:
        """A pool ends its workers by a signal, so they never come to `finish`."""
        self._post_branches()
        self._coverage.finish()

    def start(self, patches: Patches) -> None:
        # It is never taken away, since rewritten code may outlive a notebook's check.
        setattr(builtins, rewriting.HOOKS, self._steering)
        os.register_at_fork(after_in_child=self._steering.forget_the_running_loops)
        loading.install(patches, self.rewrite, self._settings.drafts)
        patches.when_torch_is_imported(lambda _: self._install(patches), before=STOOD_IN_PACKAGES)

    def _install(self, patches: Patches) -> None:
        """All that a check changes in a process, in order. Earlier stand-ins see a call first."""
        from trainer_plugins.simulator import _interface as simulator

        from .learning import Learning
        from .loops import Loops
        from .resuming import Resuming
        from .rows import origins
        from .rows.reader import Rows
        from .trainers import TrainerRehearsal

        settings = self._settings
        self._endings.rows = rows = Rows(settings.rows, self._coverage)
        self._at_the_end.append(rows.finish)
        sizing, watch_growth = self._sizing(patches, rows)
        parts = settings, rows, self._coverage, self._steering, watch_growth
        resuming = Resuming(settings, self._folder, self._coverage)
        trainers = TrainerRehearsal(*parts, resuming)
        self.loops = loops = Loops(*parts, is_taken=trainers.owns, stop=self._stop_endless_loop)
        rows.drivers += trainers, self.loops
        stand_ins = [*resuming.stand_ins(), *sizing, *self._cutting(trainers)]
        stand_ins += *self._shrinking(rows, trainers), *zero_config.STAND_INS, *origins.STAND_INS
        patches.set_environment(REHEARSAL, "1")
        if not settings.is_full_size:  # where no tensor of any size has values
            records = self._folder, rows, self._coverage, self.log, self._steering
            self._learning = Learning(settings, *records, self._endings.settles_later)
            trainers.learning = self._learning
            self._learning.own_loops_steps = lambda: loops.planned_steps
            stand_ins[:0] = self._learning.stand_ins()
            self._at_the_end.insert(0, _unless_a_worker(self._learning.finish))
        is_data_parallel = bool(settings.devices and not settings.ranks)
        room = functools.partial(require_room, self._folder, "one tensor")
        devices = self._devices(os.environ.get(_VISIBLE, ""))
        simulator.rehearse(patches, devices, is_data_parallel, self.log, stand_ins, room)
        patches.wrap(os, "putenv", self._set_a_variable)
        rows.install(patches)
        resuming.install(patches)
        self.loops.install(patches)
        self._coverage.install(patches)
        self._at_the_end += self._coverage.finish, loops.queues.end_the_feeders
        self._repair(patches)
        if self._learning is not None:
            self._learning.install(patches)
        if settings.keeps_numbers and not settings.is_full_size:
            from .checksums import Checksums

            (checksums := Checksums(self._folder)).install(patches)
            self._at_the_end.append(_unless_a_worker(checksums.finish))

    def _sizing(
        self, patches: Patches, rows: "Rows"
    ) -> "tuple[list[StandIn], Callable[[], Growth] | None]":
        if (card := self._settings.card) is None:
            return [], None
        from trainer_plugins.simulator import _interface as simulator

        from .sizing.growth import Growth
        from .sizing.run import FullSizeRun

        tracker = simulator.track_memory(patches, card, full_size=self._settings.is_full_size)
        if not self._settings.is_full_size:
            return [], None
        self._departures.record(Departure.VALUES, "run it with made-up values")
        run = FullSizeRun(patches, tracker, self._folder, rows)
        self._at_the_end.append(_unless_a_worker(lambda: run.finish(self._coverage.now)))
        return run.stand_ins(), functools.partial(Growth, tracker)

    def _cutting(self, progress: Progress) -> list[StandIn]:
        settings, scratch = self._settings, self._folder.path
        adjust = shrink.cap_arguments if settings.shrink and not settings.keeps_batches else None
        resumes = not settings.is_full_size
        # At full size the last step comes after the cut, so that it can have the largest batch.
        steps = settings.steps - 1 if settings.is_full_size else settings.steps
        return ShortRun(steps, scratch, adjust, progress, resumes=resumes).stand_ins()

    def _shrinking(self, rows: "Rows", trainers: "TrainerRehearsal") -> list[StandIn]:
        if not self._settings.shrink:
            return []
        from .small_batches import keep_small

        def may_cut(current: "Pass") -> bool:
            """Other code may count on a batch's length, unless --gpu has run it at full size."""
            return bool(self._settings.card) or (trainers.owns(current) and trainers.limits_length)

        rows.on_batch.append(functools.partial(keep_small, may_cut))
        parts = self._settings, self._departures, self._coverage
        return shrink.stand_ins(*parts, may_drop=lambda: self._may_drop_layers)

    def _repair(self, patches: Patches) -> None:
        from trainer_plugins._placement.repair.policy import Policy
        from trainer_plugins._placement.repair.repairer import Repairer
        from trainer_plugins._placement.repair.watching.watch import Watch
        from trainer_plugins._placement.trainers.global_patches import accelerate_patches
        from trainer_plugins.simulator._interface import usable_device

        config = self._settings.config or DevicePlacementConfig()
        ledger = Ledger(Report(), self.log.store)
        policy = Policy(
            ledger,
            raises=False,
            steps_aside=False,
            device_names=AS_CUDA,
            usable_device=usable_device,
        )
        repairer = Repairer(config, ledger, policy)
        attach_to_every_trainer(patches, config)
        patches.when_imported("accelerate", lambda _: patches.enter(accelerate_patches))
        patches.enter_in_new_threads(lambda: Watch(repairer))
        patches.enter(Watch(repairer))

    def _set_a_variable(self, putenv: Callable[..., None], name: bytes, value: bytes, /) -> None:
        """A job may choose its GPUs after it has imported torch, until it first uses one."""
        from trainer_plugins.simulator._interface import show_devices

        putenv(name, value)
        if os.fsdecode(name) == _VISIBLE:
            show_devices(self._devices(os.fsdecode(value)))

    def _devices(self, visible: str) -> int:
        is_listed = visible and not visible.startswith("-")
        return self._settings.devices or (len(visible.split(",")) if is_listed else DEFAULT_DEVICES)

    def _stop_endless_loop(self) -> None:
        note("a loop that goes on past --steps is stopped, so the code after it is not checked")
        self._has_ended_early()
        self.finish()
        self._coverage.update(stopped=True)
        self._stop()

    def _has_ended_early(self) -> None:
        if self._learning is not None:
            self._learning.has_failed = True

    def finish(self) -> None:
        for step in self._at_the_end:
            step()

    def failure(self, error: BaseException) -> Failure:
        self._has_ended_early()
        return self._endings.explain(error)
