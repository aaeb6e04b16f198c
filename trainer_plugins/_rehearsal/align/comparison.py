"""Runs a script on several processes, then on one."""

import functools

from trainer_plugins._core.findings.finding import Finding, counted
from trainer_plugins._core.notes import tell
from trainer_plugins._run.script import Script

from ..failures import Cause, Failure, JobError
from ..folder import RunFolder
from ..launch.child import command_for
from ..launch.cleanup import workspace
from ..launch.member import Member, notes_in
from ..launch.processes import launch, on_ranks
from ..sandbox.effects import Effects
from ..sandbox.permissions import Permissions
from .runs import Comparison, ParallelRun, SingleRun


def compare(
    script: Script,
    *,
    ranks: int,
    steps: int,
    rtol: float,
    atol: float,
    timeout: float,
    permissions: Permissions,
) -> tuple[Comparison, list[Finding]]:
    """With findings about the ranks, nothing is compared. Raises `JobError` if a run fails."""
    if ranks < 2:
        raise JobError(Failure(Cause.ENVIRONMENT, "--ranks must be 2 or more"))
    import torch

    on_cpu = torch.cuda.device_count() < ranks
    notes: dict[str, None] = {}
    with workspace() as root:
        parallel = ParallelRun(script, steps, ranks, on_cpu, RunFolder.create(root), rtol, atol)
        single = SingleRun(**vars(parallel))
        for run, count in ((parallel, ranks), (single, 1)):
            where = "the CPU" if on_cpu else "GPUs"
            tell(f"running as {counted(count, 'process', 'es')} on {where}")
            folder = RunFolder.create(root)
            command = on_ranks(count, command_for(functools.partial(run, folder.path), folder))
            failure = launch(command, Member(folder, None, ranks), folder, permissions, timeout)
            notes |= dict.fromkeys(note.message for note in notes_in(folder))
            findings = list({f.operation: f for f in parallel.shared.read(Finding)}.values())
            if (failure := (effects := Effects.of(folder)).explain(failure)) or findings:
                break
        for text in (*notes, *(note.message for note in effects.notes())):
            tell(f"note: {text}")
        if failure:
            raise JobError(failure)
        return (Comparison() if findings else parallel.shared.read(Comparison)[0]), findings
