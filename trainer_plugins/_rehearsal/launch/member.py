"""Prepares each Python process under `check` or `align`, before its script starts."""

import dataclasses
import faulthandler
import functools
import os
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from trainer_plugins._core import stand_ins
from trainer_plugins._core.notes import Note, say_each_note_once
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import own_ranks
from trainer_plugins._core.stand_ins import StandIn
from trainer_plugins._core.upstream import SPAWNED_MAIN
from trainer_plugins._core.yaml_files import ConfigError
from trainer_plugins._run import inherited

from ..failures import Cause, Failure, JobError, death, failure_of
from ..folder import RunFolder
from .allowance import before_fetching_shards
from .launchers import keep_launches_local
from .processes import Process, stack_of

Result = TypeVar("Result")
Record = Callable[[BaseException], None]


class _EndedRank(Protocol):
    pid: int
    exitcode: int


@dataclasses.dataclass(frozen=True)
class Member:
    """Tells the command, through `folder`, of the process's notes and of how it ended."""

    folder: RunFolder
    ranks: int | None
    devices: int
    plays_all_ranks: bool = False
    command_pid: int = dataclasses.field(default_factory=os.getpid)

    def __call__(self) -> None:
        self.join(Patches(), failure_of)

    def join(self, patches: Patches, explain: Callable[[BaseException], Failure]) -> None:
        stack = os.open(self.folder.stack(os.getpid()), os.O_WRONLY | os.O_CREAT)
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGUSR1, stack, all_threads=False)
        self.folder.post(Process(os.getpid(), next(iter(own_ranks()), None)), os.getpid())
        inherited.keep_in_any_environment(patches)
        say_each_note_once(patches, lambda note: self.folder.post_once(note, note.message))
        keep_launches_local(patches, self.ranks, self.devices, as_one=self.plays_all_ranks)
        record = functools.partial(self._record, explain)
        patches.wrap(sys, "excepthook", functools.partial(self._at_an_uncaught_error, record))
        # These two catch a child's error before the hook above could see it.
        in_a_child = functools.partial(_recording_errors, record)

        def spawn(main: Callable[..., object], function: object, *rest: object) -> object:
            return main(functools.partial(in_a_child, function), *rest)

        run = StandIn("multiprocessing.process:BaseProcess.run", in_a_child)
        shards = functools.partial(before_fetching_shards, self.folder)
        weights = StandIn("transformers.utils.hub:get_checkpoint_shard_files", shards)
        stand_ins.install(patches, [run, StandIn(SPAWNED_MAIN, spawn), weights])

    def _at_an_uncaught_error(
        self,
        record: Record,
        original: Callable[..., None],
        kind: type,
        error: BaseException,
        traceback: object,
    ) -> None:
        is_started_by_us = os.getppid() == self.command_pid or "LOCAL_RANK" in os.environ
        if is_started_by_us or "torch" in sys.modules:
            record(error)
        else:  # a helper of the script's, whose failure is for the script to judge
            original(kind, error, traceback)

    def _record(self, explain: Callable[[BaseException], Failure], error: BaseException) -> None:
        if type(error).__name__ == "ChildFailedError":  # torchrun's
            return self.folder.post(self._failure_of_a_rank(vars(error)["failures"]), os.getpid())
        if isinstance(error, JobError):
            failure = error.failure
        elif isinstance(error, ConfigError):
            failure = Failure(Cause.ENVIRONMENT, str(error))
        else:
            failure = explain(error)
        for rank in own_ranks():
            failure = failure.reworded(f"rank {rank}: {{}}")
        return self.folder.post(failure, os.getpid())

    def _failure_of_a_rank(self, failures: Mapping[int, _EndedRank]) -> Failure:
        """A rank that died without a word is the cause, unless the launcher itself ended it."""
        for rank, ended in sorted(failures.items(), key=lambda f: f[1].exitcode == -signal.SIGTERM):
            if self.folder.get(Failure, ended.pid) is None:
                failure = death(f"rank {rank}", ended.exitcode, stack_of(self.folder, ended.pid))
                is_collateral = ended.exitcode == -signal.SIGTERM and len(failures) > 1
                return dataclasses.replace(failure, is_consequence=is_collateral)
        return Failure(Cause.ERROR, "a rank failed", is_consequence=True)


def notes_in(folder: RunFolder) -> list[Note]:
    return sorted(folder.read(Note), key=lambda note: note.time)


def _recording_errors(record: Record, function: Callable[..., Result], /, *args: object) -> Result:
    try:
        return function(*args)
    except Exception as error:
        if "torch" in sys.modules:
            record(error)
        raise
