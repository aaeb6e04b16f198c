"""Runs a job in child processes, says how they ended, and leaves none behind."""

import contextlib
import dataclasses
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from .._base.frames import package_of
from .._base.patching import Patches
from . import inherited
from .containment import shell
from .keeper import MARK, end_processes

INTERRUPTED = "interrupted"


@dataclasses.dataclass
class Failure:
    """Why a process did not finish. `details` is its traceback or stack, if that helps."""

    message: str
    details: str = ""
    is_finding: bool = False
    is_consequence: bool = False  # of another process's end, as a launcher's failure is
    time: float = dataclasses.field(default_factory=time.time)

    def print_details(self) -> None:
        if self.details:
            print(f"\n{self.details.rstrip()}", file=sys.stderr, flush=True)


class JobError(Exception):
    """Ends a job with a failure that is already put into words."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def script_traceback(error: BaseException) -> str:
    """The traceback as Python would have printed it without us."""
    summary: Any = traceback.TracebackException.from_exception(error)
    part = summary
    while part is not None:
        theirs = [f for f in part.stack if package_of(f.filename) != "trainer_plugins"]
        start = next((i for i, f in enumerate(theirs) if package_of(f.filename) != "python"), None)
        # A syntax error has no frame in the script. Any other such error is ours, so show it all.
        if start is not None or isinstance(error, SyntaxError):
            part.stack[:] = theirs[start:] if start is not None else []
        part = part.__cause__ or part.__context__
    return "".join(summary.format())


def save(path: Path, value: Any) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(pickle.dumps(value))
    draft.replace(path)


def load(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None


def torchrun_flags(ranks: int | str) -> list[str]:
    return ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]


def on_ranks(ranks: int, command: list[str]) -> list[str]:
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *torchrun_flags(ranks),
        "--no-python",
    ]
    return [*launcher, *command] if ranks > 1 else command


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Ours and that of the jobs that we start."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def launch(
    command: list[str],
    member: Callable[[], None],
    directory: Path,
    timeout: float,
    is_over: Callable[[], bool] = bool,
) -> Failure | None:
    """Run `command`, with `member()` at the start of each Python process under it.

    Ends it early once `is_over()`. Returns the failure that caused any others.
    """
    with Patches() as patches:
        inherited.bequeath(patches, member)
        patches.set_environment(MARK, str(directory))
        patches.set_environment("PYTHONUNBUFFERED", "1")
        if "torch.distributed.run" in command and "OMP_NUM_THREADS" not in os.environ:
            patches.set_environment("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // 2, 1)))
        patches.set_environment("PATH", shell.search_path(directory))
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            patches.on_undo(signal.signal, stop, signal.signal(stop, signal.default_int_handler))
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        try:
            return _wait(child, directory, timeout, is_over)
        except KeyboardInterrupt:
            return Failure(INTERRUPTED)
        finally:
            end_processes(directory)
            with contextlib.suppress(ProcessLookupError, PermissionError):  # it has ended already
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def _wait(
    child: "subprocess.Popen[bytes]", directory: Path, timeout: float, is_over: Callable[[], bool]
) -> Failure | None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return _cause(directory, child.wait(0.2), child.pid)
        if is_over():
            return _first_failure(directory)
    message = (
        f"the script was still running after {timeout:g} s; if it is only slow, raise --timeout"
    )
    return _first_failure(directory) or Failure(message, _stacks(directory))


def _first_failure(directory: Path) -> Failure | None:
    failures = map(load, directory.glob("failure.*"))
    return min(failures, key=lambda failure: (failure.is_consequence, failure.time), default=None)


def _cause(directory: Path, status: int, pid: int) -> Failure | None:
    failure = _first_failure(directory)
    if status != 0 and (failure is None or status < 0):
        return death("the script", status, directory, pid)
    return failure


def death(who: str, status: int, directory: Path, pid: int) -> Failure:
    how = f"exited with status {status}"
    if status < 0:
        how = f"died of signal {signal.Signals(-status).name}"
    return Failure(f"{who} {how}", _stack(directory / f"stack.{pid}"))


def _stack(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def _stacks(directory: Path) -> str:
    """Where each rank is, or each process if there are no ranks."""
    names = {int(path.suffix[1:]): load(path) for path in directory.glob("process.*")}
    ranks = {pid: name for pid, name in names.items() if name.startswith("rank")}
    for pid in (names := ranks or names):
        with contextlib.suppress(psutil.Error):  # it has ended
            if psutil.Process(pid).environ().get(MARK) == str(directory):
                os.kill(pid, signal.SIGUSR1)
    time.sleep(0.3)  # for faulthandler to write
    stacks = sorted((name, _stack(directory / f"stack.{pid}")) for pid, name in names.items())
    return "\n".join(f"Where {name} was:\n{stack}" for name, stack in stacks if stack)
