"""Runs a job in child processes, says how they ended, and leaves none behind."""

import contextlib
import dataclasses
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from .._base.frames import package_of


class Job(Protocol):
    """What each rank runs. It is pickled to get there."""

    def __call__(self, directory: Path, rank: int) -> None: ...


@dataclasses.dataclass
class Failure:
    """Why a rank did not finish. `details` is its traceback or stack, if that helps."""

    message: str
    details: str = ""
    is_mismatch: bool = False
    time: float = dataclasses.field(default_factory=time.time)

    def print_details(self) -> None:
        if self.details:
            print(f"\n{self.details.rstrip()}", file=sys.stderr, flush=True)


class JobError(Exception):
    """Ends a job with a failure that is already put into words."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def script_traceback(error: BaseException) -> str:
    """The traceback from the script's first frame on, as Python would have printed it."""
    entry = error.__traceback__
    while entry and package_of(entry.tb_frame.f_code.co_filename) in ("trainer_plugins", "python"):
        entry = entry.tb_next
    # A syntax error has no frame in the script. Any other such error is ours, so show it all.
    entry = entry or (None if isinstance(error, SyntaxError) else error.__traceback__)
    return "".join(traceback.format_exception(type(error), error, entry))


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A temporary folder, through which a job's processes talk to the command."""
    with tempfile.TemporaryDirectory(prefix="trainer-plugins-", ignore_cleanup_errors=True) as name:
        yield Path(name)


def save(path: Path, value: Any) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_bytes(pickle.dumps(value))
    draft.replace(path)


def load(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None


def torchrun_flags(ranks: int | str) -> list[str]:
    return ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]


def launch(job: Job, directory: Path, ranks: int, timeout: float) -> Failure | None:
    """Run `job` once on each rank. Returns the failure that caused any others."""
    directory.mkdir(parents=True, exist_ok=True)
    save(directory / "job", job)
    command = [sys.executable, "-m", f"{__package__}.child", str(directory), str(ranks)]
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if ranks > 1:
        environment.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // ranks, 1)))
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = [signal.signal(stop, signal.default_int_handler) for stop in stops]
    child = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        return _cause(directory, ranks, child.wait(timeout))
    except subprocess.TimeoutExpired:
        message = (
            f"the script was still running after {timeout:g} s; if it is only slow, raise --timeout"
        )
        return _first_failure(directory, ranks) or Failure(message, _stacks(directory, ranks))
    except KeyboardInterrupt:
        return Failure("interrupted")
    finally:
        # The launcher first, so that it starts no more. Each rank leads a group with its workers.
        _kill_group(child.pid)
        child.wait()
        for pid in _pids(directory, ranks).values():
            _kill_group(pid)
        for stop, handler in zip(stops, handlers, strict=True):
            signal.signal(stop, handler)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # it has ended already
        os.killpg(pid, signal.SIGKILL)


def _pids(directory: Path, ranks: int) -> dict[int, int]:
    return {rank: pid for rank in range(ranks) if (pid := load(directory / f"pid.{rank}"))}


def _who(rank: int, ranks: int) -> str:
    return f"rank {rank}" if ranks > 1 else "the script"


def _first_failure(directory: Path, ranks: int) -> Failure | None:
    failures = {rank: f for rank in range(ranks) if (f := load(directory / f"failure.{rank}"))}
    if not failures:
        return None
    rank = min(failures, key=lambda rank: failures[rank].time)
    prefix = f"rank {rank}: " if ranks > 1 else ""
    return dataclasses.replace(failures[rank], message=prefix + failures[rank].message)


def _cause(directory: Path, ranks: int, status: int) -> Failure | None:
    statuses = {0: status} if ranks == 1 else load(directory / "statuses") or {}
    failure = _first_failure(directory, ranks)
    for rank, code in statuses.items():
        is_collateral = ranks > 1 and code == -signal.SIGTERM and (failure or len(statuses) > 1)
        if code == 0 or is_collateral or (directory / f"failure.{rank}").exists():
            continue
        how = (
            f"died of signal {signal.Signals(-code).name}"
            if code < 0
            else f"exited with status {code}"
        )
        return Failure(f"{_who(rank, ranks)} {how}", _stack(directory, rank))
    if failure is None and status != 0:
        return Failure(f"the launcher exited with status {status}")
    return failure


def _stack(directory: Path, rank: int) -> str:
    path = directory / f"stack.{rank}"
    return path.read_text(errors="replace") if path.exists() else ""


def _stacks(directory: Path, ranks: int) -> str:
    pids = _pids(directory, ranks)
    for pid in pids.values():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)
    time.sleep(0.3)  # for faulthandler to write
    stacks = {rank: _stack(directory, rank) for rank in pids}
    return "\n".join(
        f"Where {_who(r, ranks)} was:\n{stack}" for r, stack in stacks.items() if stack
    )
