"""Runs a script on several processes, then on one."""

import functools
from collections.abc import Callable

from .._findings.finding import counted
from .._launch.child import command_for
from .._launch.containment.overlay import describe_diverted, diverted_paths
from .._launch.keeper import workspace
from .._launch.member import Member
from .._launch.processes import Failure, JobError, launch, load, on_ranks
from .._launch.script import Script
from .runs import ParallelRun, SingleRun


def compare(
    script: Script,
    *,
    ranks: int,
    steps: int,
    rtol: float,
    atol: float,
    timeout: float,
    allow_writes: bool,
    announce: Callable[[str], None],
) -> list[tuple[str, list[str]]]:
    """Each step's two losses in words, and what differs. Raises `JobError` if a run fails."""
    if ranks < 2:
        raise JobError(Failure("--ranks must be 2 or more"))
    import torch

    on_cpu = torch.cuda.device_count() < ranks
    with workspace() as directory:
        parallel = ParallelRun(script, steps, ranks, on_cpu, directory)
        single = SingleRun(**vars(parallel), rtol=rtol, atol=atol)
        for run, count in ((parallel, ranks), (single, 1)):
            where = "the CPU" if on_cpu else "GPUs"
            announce(f"running as {counted(count, 'process', 'es')} on {where}")
            (folder := directory / f"ranks-{count}").mkdir()
            command = on_ranks(count, command_for(functools.partial(run, folder), folder))
            if failure := launch(
                command, Member(folder, allow_writes, None, ranks), folder, timeout
            ):
                raise JobError(failure)
        if diverted := diverted_paths(folder):
            announce(describe_diverted(diverted))
        return list(load(directory / "verdicts"))
