"""Notices in the job that a checkpoint is written, or is read again, for --resume.

A checkpoint may be several files, written by several ranks. It is whole once the job comes to its
next optimizer step, so each rank pauses there while the command copies the files.
"""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import frames
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import plays_all_ranks
from trainer_plugins._core.stand_ins import FROM_PRETRAINED, StandIn, stand_ins_for

from ...folder import RunFolder
from ..messages import Paused, Saved, Settings
from .coverage import CoverageLog
from .later.reading import is_in_a_trainer


class Resuming:
    """Notices the job's saves and loads, and pauses the job at its first checkpoint.

    A file of weights alone counts as that checkpoint only until one with an optimizer's state
    comes.
    """

    def __init__(self, settings: Settings, folder: RunFolder, coverage: CoverageLog) -> None:
        self._folder, self._coverage = folder, coverage
        self._earlier_files = settings.earlier_files
        self.wants_a_checkpoint = settings.resumes and settings.earlier_files is None
        self._paused_for: set[bool] = set()  # each `Saved.has_an_optimizer` that has been copied

    def stand_ins(self) -> list[StandIn]:
        table: dict[str, Function] = {
            "torch:save": self._save,
            "safetensors.torch:save_file": self._save,
        }
        if self._earlier_files is not None:
            table |= {"torch:load": self._load, "safetensors.torch:load_file": self._load}
            table[FROM_PRETRAINED] = self._from_pretrained
        return stand_ins_for(table)

    def install(self, patches: Patches) -> None:
        if self.wants_a_checkpoint:
            patches.enter(register_optimizer_step_pre_hook(lambda *_: self.pause_if_saved()))

    def _save(self, original: Function, /, *args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        # A trainer tells of its checkpoints itself.
        if not (_is_pickling() or is_in_a_trainer()):
            self.on_save(has_an_optimizer=any(map(_holds_an_optimizer, (*args, *kwargs.values()))))
        return result

    def on_save(self, *, has_an_optimizer: bool) -> None:
        if steps := self._coverage.now.all_steps:
            self._coverage.update(saved=True)
            if self.wants_a_checkpoint:
                self._folder.post_once(Saved(steps, has_an_optimizer), has_an_optimizer)

    def pause_if_saved(self) -> None:
        """Any rank may have saved. One that is a step ahead of this one does not count yet."""
        if not self.wants_a_checkpoint:
            return
        now = self._coverage.now
        kinds = {s.has_an_optimizer for s in self._folder.read(Saved) if s.steps <= now.all_steps}
        if kinds - self._paused_for:
            self._paused_for, self.wants_a_checkpoint = kinds, True not in kinds
            ranks, key = 1 if plays_all_ranks() else now.ranks, os.getpid()
            self._folder.post(Paused(key, ranks, time.time(), is_final=True in kinds), key)
            while self._folder.get(Paused, key):
                time.sleep(0.01)

    def is_from_the_first_launch(self, file: Any) -> bool:
        if self._earlier_files is None:
            return False
        path = os.path.realpath(os.fsdecode(file)).removeprefix(str(self._folder.files))
        return Path(f"{self._earlier_files}{path}").is_file()

    def _load(self, original: Function, /, *args: object, **kwargs: object) -> object:
        """A stream may have no name, as where a library reads the file itself."""
        source = args[0] if args else kwargs.get("f", kwargs.get("filename"))
        file = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        has_a_name = isinstance(file, str | os.PathLike)
        if not _is_pickling() and (not has_a_name or self.is_from_the_first_launch(file)):
            self._coverage.update(resumed=True)
        return original(*args, **kwargs)

    def _from_pretrained(
        self, original: Function, cls: type, name: object, *args: object, **kwargs: object
    ) -> object:
        if self.is_from_the_first_launch(f"{name}/config.json"):
            self._coverage.update(resumed=True)
        return original(cls, name, *args, **kwargs)


def _is_pickling() -> bool:
    """torch pickles a tensor's memory with `save` and `load`, as for `broadcast_object_list`."""
    return any(frame.f_globals.get("__name__") == "torch.storage" for frame in frames())


def _holds_an_optimizer(value: object, depth: int = 3) -> bool:
    if isinstance(value, Mapping) and "param_groups" in value:
        return True
    if not (depth and isinstance(value, Mapping | list | tuple)):
        return False
    parts = value.values() if isinstance(value, Mapping) else value
    return any(_holds_an_optimizer(part, depth - 1) for part in parts)
