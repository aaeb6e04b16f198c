"""What each Python process under `check` does: simulate, repair as it goes, and report."""

import atexit
import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..._base.accelerators import hide_other_accelerators
from ..._base.notes import note
from ..._base.options import DevicePlacementConfig
from ..._base.patching import Patches
from ..._base.ranks import local_rank
from ..._base.stand_ins import STOOD_IN_PACKAGES, StandIn
from ..._cut.trainers import ShortRun
from ..._findings.finding import RANK_GONE
from ..._findings.ledger import AS_CUDA, Ledger, rename_devices
from ..._findings.report import Report
from ..._launch.every_trainer import attach_to_every_trainer
from ..._launch.failures import Cause, Failure, failure_of
from ..._launch.folder import RunFolder
from ..._launch.launchers import is_torchrun
from ..._launch.member import Member
from ..messages import DEFAULT_DEVICES, Settings
from . import shrink, zero_config
from .coverage import CoverageLog
from .fault_log import FaultLog
from .loops import Loops

if TYPE_CHECKING:
    import torch


def join(settings: Settings, member: Member) -> None:
    """Runs before the script of each process. The rest waits for the script to import torch."""
    patches = Patches()
    hide_other_accelerators(patches)
    process = CheckedProcess(settings, member.folder, stop=lambda: os._exit(0))
    member.join(patches, process.failure)
    if not is_torchrun():
        process.start(patches)
        atexit.register(process.finish)
        patches.wrap(os, "_exit", functools.partial(_finish_and_exit, process))  # as a fork ends


def _finish_and_exit(process: "CheckedProcess", exit: Callable[[int], None], status: int) -> None:
    try:
        process.finish()
    finally:
        exit(status)


class CheckedProcess:
    """One process's part of a check. `stop` ends a loop that would go on for ever."""

    def __init__(self, settings: Settings, folder: RunFolder, stop: Callable[[], None]) -> None:
        self._settings, self._folder, self._stop = settings, folder, stop
        self.log, self._coverage = FaultLog(folder), CoverageLog(folder)
        self.loops = Loops(settings.steps, self._coverage, self._stop_endless_loop)
        self._at_the_end = [self.log.finish]

    def start(self, patches: Patches) -> None:
        patches.when_torch_is_imported(lambda _: self._install(patches), before=STOOD_IN_PACKAGES)

    def _install(self, patches: Patches) -> None:
        """All that a check changes in a process, in order. Earlier stand-ins see a call first."""
        from ...simulator import _interface as simulator

        settings = self._settings
        stand_ins = [*self._sizing(patches), *self._cutting(), *self._shrinking()]
        stand_ins += zero_config.STAND_INS
        is_data_parallel = bool(settings.devices and not settings.ranks)
        device = simulator.rehearse(patches, self._devices(), is_data_parallel, self.log, stand_ins)
        self.loops.install(patches)
        self._coverage.install(patches)
        self._at_the_end.append(self._coverage.finish)
        self._repair(patches, device)

    def _sizing(self, patches: Patches) -> list[StandIn]:
        if (card := self._settings.card) is None:
            return []
        from ...simulator import _interface as simulator
        from .sizing import small_batches
        from .sizing.run import FullSizeRun

        tracker = simulator.track_memory(patches, card, full_size=self._settings.is_full_size)
        if not self._settings.is_full_size:
            return [small_batches.STAND_IN]
        run = FullSizeRun(patches, tracker, self._folder)
        self._at_the_end.append(run.finish)
        return run.stand_ins()

    def _cutting(self) -> list[StandIn]:
        settings, scratch = self._settings, self._folder.path
        adjust = shrink.cap_arguments if settings.shrink else None
        resumes = not settings.is_full_size
        return ShortRun(
            settings.steps, scratch, adjust, self._coverage, resumes=resumes
        ).stand_ins()

    def _shrinking(self) -> list[StandIn]:
        on_shrink = functools.partial(self._coverage.update, shrunk=True)
        stand_ins = shrink.stand_ins(keep_width=self._settings.keep_width, on_shrink=on_shrink)
        return stand_ins if self._settings.shrink else []

    def _repair(self, patches: Patches, device: "torch.device") -> None:
        from ..._hf.global_patches import accelerate_patches
        from ..._repair.policy import Policy
        from ..._repair.repairer import Repairer
        from ..._repair.watching.watch import Watch

        config = self._settings.config or DevicePlacementConfig()
        ledger = Ledger(Report(), self.log.store)
        policy = Policy(ledger, raises=False, steps_aside=False, device_names=AS_CUDA)
        repairer = Repairer(config, ledger, policy)
        if local_rank() is not None:  # else each call shows its device, as after mp.spawn
            repairer.device = device
        attach_to_every_trainer(patches, config)
        patches.when_imported("accelerate", lambda _: patches.enter(accelerate_patches))
        patches.enter_in_new_threads(lambda: Watch(repairer))
        patches.enter(Watch(repairer))

    def _devices(self) -> int:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        is_listed = visible and not visible.startswith("-")
        return self._settings.devices or (len(visible.split(",")) if is_listed else DEFAULT_DEVICES)

    def _stop_endless_loop(self) -> None:
        note("a loop that goes on past --steps is stopped, so the code after it is not checked")
        self.finish()
        self._coverage.update(stopped=True)
        self._stop()

    def finish(self) -> None:
        for step in self._at_the_end:
            step()

    def failure(self, error: BaseException) -> Failure:
        """Why the script ended: at a fault, at a limit of the simulator, or at its own error."""
        failure = failure_of(error)
        if "torch" not in sys.modules and not isinstance(error, ImportError):
            return failure
        importlib.import_module("torch")  # first, since that sets the simulator up
        from ...simulator._interface import as_simulator_error, is_a_gap

        if fatal := self.log.explain_fatal(error):
            message = "the run stopped at one that cannot be repaired, so there may be more"
            return Failure(Cause.FAULT, message, is_consequence=fatal.operation == RANK_GONE)
        if limit := as_simulator_error(error):
            return Failure(Cause.SIMULATOR, str(limit))
        details = "".join(
            line if line.startswith(" ") else rename_devices(line, AS_CUDA)  # not source
            for line in failure.details.splitlines(keepends=True)
        )
        if is_a_gap(error):
            message = (
                f"our simulator failed with {type(error).__name__} at the last line above. "
                "That says nothing about the script on a GPU: please report it"
            )
            return Failure(Cause.SIMULATOR, message, details)
        return dataclasses.replace(failure, details=details)
