"""Records how much of the job has run, in the real job's terms."""

import dataclasses
import math
import os
import sys
from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple

from trainer_plugins._core.foreign import TrainingArguments
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import launched_ranks, real_ranks

from ...folder import RunFolder
from ..messages import Coverage

# On a trainer's arguments: each value that we have replaced, paired with ours.
_CAPPED = "_trainer_plugins_capped"
_has_capped: set[str] = set()  # the arguments that change the count of steps


def cap(args: TrainingArguments, name: str, value: int) -> None:
    """Change a trainer's argument, and remember the real run's."""
    vars(args)[_CAPPED] = vars(args).get(_CAPPED, {}) | {name: (real_value(args, name), value)}
    _has_capped.update({name} - {"save_total_limit"})
    setattr(args, name, value)


def has_capped() -> bool:
    return bool(_has_capped)


def as_written(args: TrainingArguments) -> dict[str, int]:
    """The real run's values of the arguments that we have changed, and the job has not since."""
    capped = vars(args).get(_CAPPED, {}).items()
    return {name: written for name, (written, ours) in capped if getattr(args, name) == ours}


def real_value(args: TrainingArguments, name: str) -> Any:
    """Returns an argument as the real run would have it."""
    return as_written(args).get(name, getattr(args, name))


class RankInGroup(NamedTuple):
    rank: int
    ranks: int


class CoverageLog:
    """Posts this process's coverage at each change, since the process may be killed."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.now = folder, Coverage()
        self._planned: list[int] = []  # for each trainer's run, or 0
        self.place_in_the_group: RankInGroup | None = None  # which outlasts the process group

    def update(self, **changes: int) -> None:
        if (new := dataclasses.replace(self.now, **changes)) != self.now:  # type: ignore[arg-type]
            self.now = new
            self._folder.post(new, os.getpid())

    def install(self, patches: Patches) -> None:
        patches.wrap(sys.modules["torch.distributed"], "init_process_group", self._form_group)
        self.update(ranks=launched_ranks())

    def _form_group(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        import torch.distributed as dist

        original(*args, **kwargs)
        self.place_in_the_group = RankInGroup(dist.get_rank(), dist.get_world_size())
        self.update(ranks=dist.get_world_size())

    def finish(self) -> None:
        from trainer_plugins.simulator import counts

        if counts.kernels:
            self.update(used_device=True)

    def on_train(self, planned: int, *, is_cut: bool) -> None:
        self._planned.append(planned)
        total = sum(self._planned) if all(self._planned) else 0
        self.update(planned_steps=total, cut=self.now.cut or (not total and is_cut))

    def on_step(self, *, is_later: bool) -> None:
        if is_later:
            self.update(later_steps=self.now.later_steps + 1)
        else:
            self.update(steps=self.now.steps + 1)


def real_steps(args: TrainingArguments, rows: object, steps: int) -> int:
    """The steps of the job as written, where ours has `steps`. 0 if we cannot be sure."""
    written = as_written(args)
    if args.max_steps > 0 or not (_has_capped or real_ranks() > args.world_size):
        return steps
    is_a_copy = _has_capped and _CAPPED not in vars(args)  # of arguments that we have capped
    if is_a_copy or not isinstance(rows, Sized):
        return 0

    def count(values: Mapping[str, int], ranks: int) -> int:
        size = values["per_device_train_batch_size"] * ranks * max(args.n_gpu, 1)
        batches = (math.floor if args.dataloader_drop_last else math.ceil)(len(rows) / size)
        updates = math.ceil(batches / values["gradient_accumulation_steps"])
        return math.ceil(args.num_train_epochs * max(updates, 1))

    if count(vars(args), args.world_size) != steps or hasattr(args, "num_generations"):
        return 0  # this trainer counts in its own way
    return count(vars(args) | written, max(real_ranks(), args.world_size))
