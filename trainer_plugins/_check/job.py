"""What each Python process under `check` does: simulate, repair as it goes, and keep a log."""

import atexit
import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._base.accelerators import hide_other_accelerators
from .._base.cards import Card
from .._base.notes import note
from .._base.options import DevicePlacementConfig
from .._base.patching import Patches
from .._base.ranks import launched_ranks, local_rank
from .._findings.finding import RANK_GONE
from .._findings.ledger import Ledger, rename_devices
from .._findings.report import Report
from .._launch.coverage import CoverageLog
from .._launch.every_trainer import attach_to_every_trainer
from .._launch.launchers import is_torchrun
from .._launch.member import Member, plain_failure
from .._launch.processes import Failure
from .._launch.short_run import ShortRun
from . import shrink
from .faults.log import FaultLog
from .loops import Loops

if TYPE_CHECKING:
    from .sizing.run import FullSizeRun

DEFAULT_DEVICES = 2
_STOOD_IN_FOR = ("bitsandbytes", "deepspeed", "flash_attn", "liger_kernel")
_AS_CUDA = {"sim": "cuda"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to check. None for `ranks` and `devices` means that the user has not said."""

    steps: int = 3
    ranks: int | None = None
    devices: int | None = None
    shrink: bool = False
    keep_width: bool = False
    allow_writes: bool = False
    config: DevicePlacementConfig | None = None
    card: Card | None = None
    is_full_size: bool = False


def join(settings: Settings, member: Member) -> None:
    """Runs before the script of each process. The rest waits for the script to import torch."""
    patches = Patches()
    hide_other_accelerators(patches)
    process = CheckedProcess(settings, member, stop=lambda: os._exit(0))
    member.enlist(patches, process.failure)
    if not is_torchrun():
        process.start(patches)
        atexit.register(process.finish)
        patches.wrap(os, "_exit", functools.partial(_finish_and_exit, process))  # as a fork ends


def _finish_and_exit(process: "CheckedProcess", exit: Callable[[int], None], status: int) -> None:
    try:
        process.finish()
    finally:
        exit(status)


def _simulator_state() -> Any:
    return sys.modules["trainer_plugins.simulator._state"]


class CheckedProcess:
    """One process's part of a check. `stop` ends a loop that would go on for ever."""

    def __init__(self, settings: Settings, member: Member, stop: Callable[[], None]) -> None:
        self._settings, self._directory, self._stop = settings, member.directory, stop
        self.log, self._coverage = FaultLog(self._directory, _AS_CUDA), CoverageLog(self._directory)
        self.loops = Loops(settings.steps, self._coverage, self._stop_endless_loop)
        self._is_simulating = False
        self._full_size_run: FullSizeRun | None = None

    def start(self, patches: Patches) -> None:
        patches.when_torch_is_imported(lambda _: self._simulate(patches), before=_STOOD_IN_FOR)

    def _simulate(self, patches: Patches) -> None:
        from .._hf.global_patches import accelerate_patches
        from .._repair.policy import Policy
        from .._repair.repairer import Repairer
        from .._repair.watching.watch import Watch
        from ..simulator._faults import listen
        from ..simulator._session import switch_on, track_memory
        from ..simulator._stand_ins import FOR_CHECK
        from ..simulator._stand_ins.packages import stand_in_for_packages
        from ..simulator._state import machine

        settings, coverage = self._settings, self._coverage
        library_stand_ins = list(FOR_CHECK)  # in the order in which they see a call
        if settings.card is not None:
            tracker = track_memory(patches, settings.card, full_size=settings.is_full_size)
        if settings.is_full_size:
            from .sizing.run import FullSizeRun

            self._full_size_run = FullSizeRun(patches, tracker, self._directory)
            library_stand_ins += self._full_size_run.stand_ins()
        library_stand_ins += ShortRun(
            settings.steps,
            self._directory,
            self._adjust_arguments,
            coverage,
            resumes=not settings.is_full_size,
        ).stand_ins()
        if settings.shrink:
            on_shrink = functools.partial(coverage.update, shrunk=True)
            library_stand_ins += shrink.stand_ins(
                keep_width=settings.keep_width, on_shrink=on_shrink
            )
        if settings.shrink and settings.card:
            from .sizing import small_batches

            library_stand_ins.append(small_batches.STAND_IN)
        config, ledger = (
            settings.config or DevicePlacementConfig(),
            Ledger(Report(), self.log.store),
        )
        policy = Policy(ledger, raises=False, steps_aside=False, device_names=_AS_CUDA)
        repairer = Repairer(config, ledger, policy)
        device = switch_on(patches, self._device_count(), True, library_stand_ins)
        if local_rank() is not None:  # else each call shows its device, as after mp.spawn
            repairer.device = device
        patches.set(machine, "offers_data_parallel", bool(settings.devices and not settings.ranks))
        patches.set(machine, "hurries", True)
        stand_in_for_packages(patches)
        listen(patches, self.log)
        self.loops.install(patches)
        attach_to_every_trainer(patches, config)
        patches.wrap(sys.modules["torch.distributed"], "init_process_group", self._form_group)
        patches.when_imported("accelerate", lambda _: patches.enter(accelerate_patches))
        patches.enter_in_new_threads(lambda: Watch(repairer))
        patches.enter(Watch(repairer))
        self._is_simulating = True
        coverage.update(ranks=launched_ranks())

    def _device_count(self) -> int:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        in_sight = (
            len(visible.split(",")) if visible and not visible.startswith("-") else DEFAULT_DEVICES
        )
        return self._settings.devices or in_sight

    def _form_group(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        from .._base.groups import world_size

        original(*args, **kwargs)
        self._coverage.update(ranks=world_size())

    def _adjust_arguments(self, args: Any) -> None:
        if self._settings.shrink:
            shrink.cap_batch_size(args)

    def _stop_endless_loop(self) -> None:
        note("a loop that goes on past --steps is stopped, so the code after it is not checked")
        self.finish()
        self._coverage.update(stopped=True)
        self._stop()

    def finish(self) -> None:
        self.log.finish()
        if self._full_size_run is not None and not _simulator_state().machine.forked:
            self._full_size_run.finish()
        if self._is_simulating and _simulator_state().counts.kernels:
            self._coverage.update(used_device=True)

    def failure(self, error: BaseException) -> Failure:
        """Why the script ended: at a fault, at a limit of the simulator, or at its own error."""
        failure = plain_failure(error)
        if "torch" not in sys.modules and not isinstance(error, ImportError):
            return failure
        importlib.import_module("torch")  # first, since that sets the simulator up
        from ..simulator._stand_ins.unsupported import as_simulator_error

        failure.details = "".join(
            line if line.startswith(" ") else rename_devices(line, _AS_CUDA)  # not source
            for line in failure.details.splitlines(keepends=True)
        )
        if fatal := self.log.explain_fatal(error):
            message = "the run stopped at one that cannot be repaired, so there may be more"
            return Failure(message, is_finding=True, is_consequence=fatal.operation == RANK_GONE)
        cause = as_simulator_error(error)
        return Failure(str(cause)) if cause else failure
