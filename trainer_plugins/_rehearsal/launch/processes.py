"""Runs a job in child processes, says how they ended, and leaves none behind."""

import contextlib
import enum
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import MARK
from trainer_plugins._run import inherited
from trainer_plugins._run.commands import path_with_our_programs, torchrun_flags

from ..failures import Cause, Failure, JobError, death
from ..folder import RunFolder
from ..programs import add_programs
from ..sandbox.downloads import keep_awaited_downloads, keep_downloads
from ..sandbox.permissions import Permissions
from .allowance import MemoryWatch

OUR_ROLE = "trainer-plugins"  # torchrun's ROLE_NAME, if we start a script several times


class Output(enum.Enum):
    """Where a job's output goes."""

    PASSED_ON = enum.auto()
    ON_STDERR = enum.auto()
    HIDDEN = enum.auto()  # in the run's folder


class Process(NamedTuple):
    """A message: a Python process has started. `rank` is None unless the job has several."""

    pid: int
    rank: int | None

    @property
    def name(self) -> str:
        return "the script" if self.rank is None else f"rank {self.rank}"


def on_ranks(ranks: int, command: list[str]) -> list[str]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", *torchrun_flags(ranks)]
    return [*torchrun, f"--role={OUR_ROLE}", "--no-python", *command] if ranks > 1 else command


def launch(
    command: list[str],
    member: Callable[[], None],
    folder: RunFolder,
    permissions: Permissions,
    timeout: float,
    output: Output = Output.PASSED_ON,
    is_over: Callable[[], bool] = bool,
) -> Failure | None:
    """Run `command` contained, with `member()` at the start of each Python process under it.

    Ends it early once `is_over()`. Returns the failure that caused any others.
    """
    from ..sandbox.start import Starter  # late: it needs POSIX, and `run` and `sft` do not

    with Patches() as patches:
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            patches.on_undo(signal.signal, stop, signal.signal(stop, signal.default_int_handler))
        stream = 2 if output is Output.ON_STDERR else None
        if output is Output.HIDDEN:
            stream = patches.enter(folder.output.open("ab")).fileno()
        try:
            starter = patches.enter(Starter(folder, permissions, stream))
            patches.on_undo(_end, starter.process, folder)
            add_programs(folder, ["deepspeed"], f"{__package__}.deepspeed_command")
            memory = patches.enter(MemoryWatch(folder, permissions.memory))
            with Patches() as environment:  # A program that we start later must not get the job's.
                _prepare_environment(environment, command, member, folder)
                starter.run(environment, command)
            failure = _wait(starter.process, folder, timeout, is_over)
            return memory.failure or failure
        except JobError as error:
            return error.failure
        except KeyboardInterrupt:
            return Failure(Cause.INTERRUPT, "interrupted")


def _prepare_environment(
    patches: Patches, command: list[str], member: Callable[[], None], folder: RunFolder
) -> None:
    inherited.pass_on(patches, member)
    patches.set_environment(MARK, str(folder.path))
    patches.set_environment("PYTHONUNBUFFERED", "1")
    patches.set_environment("PATH", f"{folder.programs}{os.pathsep}{path_with_our_programs()}")
    for_speed = {"OMP_WAIT_POLICY": "passive"}  # else idle threads spin while Python works
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        for_speed["THP_MEM_ALLOC_ENABLE"] = "1"  # torch's large tensors then take few page faults
    if "torch.distributed.run" in command:
        for_speed["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 1) // 2, 1))
    for name in for_speed.keys() - os.environ.keys():
        patches.set_environment(name, for_speed[name])


def _end(child: "subprocess.Popen[bytes]", folder: RunFolder) -> None:
    folder.end_processes()
    with contextlib.suppress(ProcessLookupError, PermissionError):  # it has ended already
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    keep_downloads(folder)


def _wait(
    child: "subprocess.Popen[bytes]", folder: RunFolder, timeout: float, is_over: Callable[[], bool]
) -> Failure | None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            status, failure = child.wait(0.2), _first_failure(folder)
            if status != 0 and (failure is None or status < 0):
                return death("the script", status, stack_of(folder, child.pid))
            return failure
        keep_awaited_downloads(folder)
        if is_over():
            return _first_failure(folder)
    message = (
        f"the script was still running after {timeout:g} s; if it is only slow, raise --timeout"
    )
    return _first_failure(folder) or Failure(Cause.TIMEOUT, message, _stacks(folder))


def _first_failure(folder: RunFolder) -> Failure | None:
    return min(folder.read(Failure), key=lambda f: (f.is_consequence, f.time), default=None)


def cpu_seconds_in(folder: RunFolder) -> dict[int, float]:
    """What each Python process of a run that is still alive has used, by its id."""
    used = {}
    for process in folder.read(Process):
        with contextlib.suppress(psutil.Error):  # It has ended.
            used[process.pid] = sum(psutil.Process(process.pid).cpu_times()[:2])
    return used


def stack_of(folder: RunFolder, pid: int) -> str:
    path = folder.stack(pid)
    return path.read_text(errors="replace") if path.exists() else ""


def _stacks(folder: RunFolder) -> str:
    """Where each rank is, or each process if there are no ranks."""
    alive = {process.pid for process in folder.processes()}
    members = [process for process in folder.read(Process) if process.pid in alive]
    members = [process for process in members if process.rank is not None] or members
    for process in members:
        with contextlib.suppress(ProcessLookupError):  # it has just ended
            os.kill(process.pid, signal.SIGUSR1)
    time.sleep(0.3)  # for faulthandler to write
    stacks = sorted((process.name, stack_of(folder, process.pid)) for process in members)
    return "\n".join(f"Where {name} was:\n{stack}" for name, stack in stacks if stack)
