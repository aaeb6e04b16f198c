"""Tells Lightning of a shorter epoch, since it counts an epoch's batches beforehand."""

import math
from collections.abc import Iterable
from types import FrameType
from typing import Any

from trainer_plugins._core.frames import frames, owner_of, package_of

_PACKAGES = ("lightning", "pytorch_lightning")


def running_trainer(stack: Iterable[FrameType] = ()) -> Any:
    theirs = (f for f in stack or frames() if package_of(f.f_code.co_filename) in _PACKAGES)
    return next((owner for owner in map(owner_of, theirs) if hasattr(owner, "fit_loop")), None)


def is_between_batches(stack: list[FrameType]) -> bool:
    """Whether Lightning is at work on no batch, as at an epoch's end or in a checkpoint."""
    codes = (frame.f_code for frame in stack)
    parameters = {name for code in codes for name in code.co_varnames[: code.co_argcount]}
    return running_trainer(stack) is not None and parameters.isdisjoint({"batch", "batch_idx"})


def reach_of(trainer: Any) -> float:
    """Returns how many batches of the first epoch the trainer reads."""
    if not trainer.training:
        counts = {
            "validate": trainer.num_val_batches,
            "test": trainer.num_test_batches,
            "predict": trainer.num_predict_batches,
        }.get(trainer.state.stage, trainer.num_sanity_val_batches)
        return min(counts, default=math.inf)
    steps = trainer.max_steps if trainer.max_steps > 0 else math.inf
    return min(trainer.num_training_batches, steps * trainer.accumulate_grad_batches)


def shorten(trainer: Any, batches: int) -> None:
    """Has the trainer validate after that many batches, and stop after the next validated epoch."""
    trainer.val_check_batch = batches if trainer.val_check_batch != math.inf else math.inf
    loop, period = trainer.fit_loop, trainer.check_val_every_n_epoch or 1
    if loop.max_epochs in (None, -1) or loop.max_epochs > trainer.current_epoch + period + 1:
        loop.max_epochs, loop.min_epochs = trainer.current_epoch + period + 1, None
