"""What each rank of `check` does: run the script on the simulator, repairing as it goes."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base.notes import note
from .._base.options import DevicePlacementConfig
from .._base.patching import Patches
from .._base.yaml_files import ConfigError
from .._findings.ledger import Ledger, rename_devices
from .._findings.report import Report
from .._launch.every_trainer import attach_to_every_trainer
from .._launch.processes import Failure, JobError, script_traceback
from .._launch.script import Script
from .._launch.short_run import ShortRun, silence_trackers
from . import shrink
from .faults import device
from .faults.log import FaultLog

if TYPE_CHECKING:
    from .._repair.policy import Policy

USED_DEVICE = "used-device"  # a file that says that some rank ran a kernel


@dataclasses.dataclass(frozen=True)
class CheckJob:
    """A script, and how to check it."""

    script: Script
    steps: int
    devices: int
    shrink: bool
    keep_width: bool

    def __call__(self, directory: Path, rank: int) -> None:
        from .._repair.policy import Policy
        from ..simulator._state import AS_CUDA, counts

        report, path = Report(), directory / f"repairs.{rank:05}"
        ledger = Ledger(report, lambda finding: report.save(path))
        policy = Policy(ledger, raises=False, steps_aside=False, device_names=AS_CUDA)
        log = FaultLog(directory, rank, policy)
        try:
            with Patches() as patches:
                self._prepare(patches, directory, ledger, policy, log)
                self.script.run()
        except ConfigError:
            raise
        except Exception as error:
            raise JobError(_failure(error, log, policy)) from None
        finally:
            log.withdraw(log.was_handled_by_a_library)
            report.save(path)
            if counts.kernels:
                (directory / USED_DEVICE).touch()

    def _prepare(
        self, patches: Patches, directory: Path, ledger: Ledger, policy: "Policy", log: FaultLog
    ) -> None:
        from .._hf.global_patches import accelerate_patches
        from .._repair.repairer import Repairer
        from .._repair.watching.watch import Watch
        from ..simulator._faults import listen
        from ..simulator._session import switch_on
        from ..simulator._stand_ins import UNDER_DISGUISE

        stand_ins = [  # in the order in which they see a call
            *ShortRun(self.steps, directory / "output", self._adjust_arguments).stand_ins(),
            *UNDER_DISGUISE,
            *(shrink.stand_ins(keep_width=self.keep_width) if self.shrink else ()),
        ]
        config = self.script.config or DevicePlacementConfig()
        repairer = Repairer(config, ledger, policy)
        repairer.device = switch_on(patches, self.devices, True, stand_ins)
        listen(patches, log)
        silence_trackers(patches)
        attach_to_every_trainer(patches, config)
        patches.when_imported("accelerate", lambda _: patches.enter(accelerate_patches))
        patches.enter_in_new_threads(lambda: Watch(repairer))
        patches.enter(Watch(repairer))

    def _adjust_arguments(self, args: Any) -> None:
        if args.fsdp:
            note("FSDP runs as DDP")
            args.fsdp, args.fsdp_config = type(args).fsdp, None
        if self.shrink:
            shrink.cap_batch_size(args)


def _failure(error: Exception, log: FaultLog, policy: "Policy") -> Failure:
    """Why the script ended: at a fault, at a limit of the simulator, or at an error of its own."""
    from ..simulator._faults import ONE_DEVICE
    from ..simulator._stand_ins.unsupported import as_simulator_error

    details = "".join(
        line if line.startswith(" ") else rename_devices(line, policy.device_names)  # not source
        for line in script_traceback(error).splitlines(keepends=True)
    )
    message = rename_devices(str(error), policy.device_names)
    fatal = next((finding for finding in log.findings() if finding.problem in message), None)
    if fatal is None and (fatal := device.finding_from(error, message, ONE_DEVICE)):
        log.add(fatal)
    elif fatal is not None and "Traceback of TorchScript" in message:
        log.withdraw(fatal.__eq__)  # the simulator saw only the Python line that called it
        log.add(device.located(fatal, error))
    log.fatal = fatal
    if fatal is not None:
        message = "the run stopped at one that cannot be repaired, so there may be more"
        return Failure(message, details, is_mismatch=True)
    if cause := as_simulator_error(error):
        return Failure(str(cause))
    return Failure(f"the script raised {type(error).__name__}", details)
