"""What each rank of `check` does: run the script on the simulator, repairing as it goes."""

import contextlib
import dataclasses
import linecache
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._config import DevicePlacementConfig
from .._frames import PLUMBING, package_of
from .._notes import note
from .._patching import Patches
from .._report import Finding, Report, own_ranks
from .._trainers import shrink
from .._trainers.everywhere import attach_to_every_trainer
from .._trainers.rehearsal import Rehearsal
from .._yaml import ConfigError
from .processes import Failure, JobError, script_traceback
from .run import simulated_cuda
from .script import Script

_TORCH_REFUSAL = re.compile(
    r"Refusal: |be on the same device|have the same device|expected device"
    r"|expected TensorOptions.*device=cpu.*got TensorOptions.*device=(?!cpu)"
)
_FIXES = {
    "forked subprocess": "keep the dataset and the collator on the host, and let the training loop "
    "or DeviceCollator move the batch",
    "Duplicate GPU": "give each rank its own device: use accelerator.device or LOCAL_RANK, not a "
    "fixed index",
    "TensorOptions": "torch.LongTensor and its kin take host data only: convert with .long(), "
    ".float() or the like",
    "": "put the tensors of this line on one device, with .to(accelerator.device)",
}


@dataclasses.dataclass(frozen=True)
class Survey:
    script: Script
    steps: int
    devices: int
    shrink: bool
    keep_width: bool

    @staticmethod
    def results(directory: Path, ranks: int) -> tuple[Report, bool]:
        """All ranks' findings, and whether anything ran on a device."""
        report = Report()
        for rank in range(ranks):
            if (path := directory / f"report.{rank}").exists():
                for finding in Report._load(path).findings:
                    report._add(finding)
        return report, (directory / "used-device").exists()

    def __call__(self, directory: Path, rank: int) -> None:
        from ..simulator import counts
        from ..simulator._state import NAME, Refusal
        from ..simulator._unsupported import as_simulator_error

        report, path = Report(), directory / f"report.{rank}"
        try:
            with self._surveying(directory, report, path):
                self.script.run()
        except ConfigError:
            raise
        except Exception as error:
            details = script_traceback(error).replace(f"{NAME}:", "cuda:")
            # One that the repairs could not reach, as in TorchScript or a loader's worker.
            if isinstance(error, Refusal) or _TORCH_REFUSAL.search(str(error)):
                report._add(_finding_from(details))
                message = "the run stopped at one that cannot be repaired, so there may be more"
                raise JobError(Failure(message, details, is_mismatch=True)) from None
            if cause := as_simulator_error(error):
                raise JobError(Failure(str(cause))) from None
            raise JobError(Failure(f"the script raised {type(error).__name__}", details)) from None
        finally:
            report.save(path)
            if counts.kernels:
                (directory / "used-device").touch()

    @contextlib.contextmanager
    def _surveying(self, directory: Path, report: Report, path: Path) -> Iterator[None]:
        from .._repair.repairer import Repairer
        from .._repair.watch import Watch
        from .._trainers.process import accelerate_patches

        config = self.script.config or DevicePlacementConfig()
        # Saved at each new finding, so that a crash or a hang loses none.
        surveyor = Repairer(config, report, lambda finding: report.save(path))
        with contextlib.ExitStack() as stack:
            patches = stack.enter_context(Patches())
            patches.set(Repairer, "surveyor", surveyor)
            if self.shrink:
                shrink.shrink_models(patches, keep_width=self.keep_width)
            surveyor.home = stack.enter_context(simulated_cuda(self.devices))
            Rehearsal(self.steps, directory / "output", self._adjust_arguments).install(patches)
            attach_to_every_trainer(patches, config)
            patches.when_imported("accelerate", lambda _: stack.enter_context(accelerate_patches))
            patches.enter_in_new_threads(lambda: Watch(surveyor))
            stack.enter_context(Watch(surveyor))
            yield

    def _adjust_arguments(self, args: Any) -> None:
        if args.fsdp:
            note("FSDP runs as DDP")
            args.fsdp, args.fsdp_config = type(args).fsdp, None
        if self.shrink:
            shrink.cap_batch_size(args)


def _finding_from(traceback: str) -> Finding:
    """Read from the text, since that is all that a loader worker's error keeps of its frames."""
    frames = re.findall(r'File "(.+)", line (\d+), in (.+)', traceback)
    file, line, function = next(
        (frame for frame in reversed(frames) if package_of(frame[0]) not in PLUMBING), frames[-1]
    )
    last = next(filter(_TORCH_REFUSAL.search, reversed(traceback.splitlines())), "refused")
    message = re.sub(r"^([\w.]+: )+", "", last)  # without the exception's name
    return Finding(
        kind="operation",
        file=file,
        line=int(line),
        operation="unknown",
        count=1,
        fix=next(fix for sign, fix in _FIXES.items() if sign in message),
        problem=message,
        function=function,
        source=linecache.getline(file, int(line)).strip(),
        repaired=False,
        library=package_of(file),
        ranks=own_ranks(),
    )
