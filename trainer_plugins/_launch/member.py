"""What each Python process under `check` or `align` does before its script starts."""

import dataclasses
import faulthandler
import functools
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._base import stand_ins
from .._base.notes import say_each_note_once
from .._base.patching import Patches
from .._base.ranks import own_ranks
from .._base.stand_ins import StandIn
from .._base.upstream import SPAWNED_MAIN
from .._base.yaml_files import ConfigError
from . import inherited
from .containment import contain
from .launchers import keep_launches_local
from .processes import Failure, JobError, death, save, script_traceback


@dataclasses.dataclass(frozen=True)
class Member:
    """Contains the process, and tells the command through `directory` how it ended."""

    directory: Path
    allow_writes: bool
    ranks: int | None
    devices: int
    plays_all_ranks: bool = False
    command_pid: int = dataclasses.field(default_factory=os.getpid)

    def __call__(self) -> None:
        self.enlist(Patches(), plain_failure)

    def enlist(self, patches: Patches, explain: Callable[[BaseException], Failure]) -> None:
        stack = os.open(self.directory / f"stack.{os.getpid()}", os.O_WRONLY | os.O_CREAT)
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        save(self.directory / f"process.{os.getpid()}", _rank_name() or "the script")
        inherited.keep_in_any_environment(patches)
        say_each_note_once(patches, self.directory)
        contain(patches, self.directory, allow_writes=self.allow_writes)
        keep_launches_local(patches, self.ranks, self.devices, as_one=self.plays_all_ranks)
        record = functools.partial(self._record, explain)
        patches.wrap(sys, "excepthook", functools.partial(self._at_an_uncaught_error, record))
        # These two catch a child's error before the hook above could see it.
        in_a_child = functools.partial(_recording_errors, record)
        stand_ins.install(
            patches,
            [
                StandIn("multiprocessing.process:BaseProcess.run", in_a_child),
                StandIn(
                    SPAWNED_MAIN,
                    lambda main, function, *rest: main(
                        functools.partial(in_a_child, function), *rest
                    ),
                ),
            ],
        )

    def _at_an_uncaught_error(
        self, record: Callable[[BaseException], None], original: Any, *exception: Any
    ) -> None:
        is_started_by_us = os.getppid() == self.command_pid or "LOCAL_RANK" in os.environ
        if is_started_by_us or "torch" in sys.modules:
            record(exception[1])
        else:  # a helper of the script's, whose failure is for the script to judge
            original(*exception)

    def _record(self, explain: Callable[[BaseException], Failure], error: BaseException) -> None:
        if type(error).__name__ == "ChildFailedError":  # torchrun's
            failure = self._failure_of_a_rank(error.failures)  # type: ignore[attr-defined]
        else:
            if isinstance(error, JobError):
                failure = error.failure
            else:
                failure = Failure(str(error)) if isinstance(error, ConfigError) else explain(error)
            if name := _rank_name():
                failure = dataclasses.replace(failure, message=f"{name}: {failure.message}")
        save(self.directory / f"failure.{os.getpid()}", failure)

    def _failure_of_a_rank(self, failures: dict[int, Any]) -> Failure:
        """A rank that died without a word is the cause, unless the launcher itself ended it."""
        for rank, ended in sorted(failures.items(), key=lambda f: f[1].exitcode == -signal.SIGTERM):
            if not (self.directory / f"failure.{ended.pid}").exists():
                failure = death(f"rank {rank}", ended.exitcode, self.directory, ended.pid)
                is_collateral = ended.exitcode == -signal.SIGTERM and len(failures) > 1
                return (
                    failure if not is_collateral else Failure(failure.message, is_consequence=True)
                )
        return Failure("a rank failed", is_consequence=True)


def plain_failure(error: BaseException) -> Failure:
    is_peer_lost = "by peer" in str(error)
    message = f"the script raised {type(error).__name__}"
    return Failure(message, script_traceback(error), is_consequence=is_peer_lost)


def _rank_name() -> str | None:
    return next((f"rank {rank}" for rank in own_ranks()), None)


def _recording_errors(
    record: Callable[[BaseException], None], function: Callable[..., Any], /, *args: Any
) -> Any:
    try:
        return function(*args)
    except Exception as error:
        if "torch" in sys.modules:
            record(error)
        raise
