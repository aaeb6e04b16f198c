"""Tells Lightning of a shorter epoch, since it counts batches beforehand, and skips its epochs."""

import math
from collections.abc import Iterable
from types import FrameType
from typing import Any

from trainer_plugins._core import peers
from trainer_plugins._core.frames import frames, owner_of, package_of

from ...messages import Departure
from .steering import Steering

_PACKAGES = ("lightning", "pytorch_lightning")
_WAIT_SECONDS = 5  # for the other ranks. Without their answer, no rank skips.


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


def shorten(trainer: Any, batches: int, steering: Steering) -> None:
    """Has the trainer validate after that many batches, and leaves out most of its epochs.

    After two epochs it stops, or goes on to the last ones if a branch has not run.
    """
    trainer.val_check_batch = batches if trainer.val_check_batch != math.inf else math.inf
    loop, period = trainer.fit_loop, trainer.check_val_every_n_epoch or 1
    end = max(trainer.current_epoch, 1) + period  # An epoch before that one is validated.
    steps_per_epoch = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
    if trainer.max_steps > 0 and (epochs := trainer.max_steps // steps_per_epoch) > end:
        # Our short epochs would not come to max_steps.
        loop.max_epochs = epochs if loop.max_epochs in (None, -1) else min(epochs, loop.max_epochs)
    if loop.max_epochs in (None, -1):
        loop.max_epochs, loop.min_epochs = end, None
    elif trainer.current_epoch and (skipped := loop.max_epochs - end - 1) > 0:
        wants_to = steering.departures.allows(Departure.JUMP) and bool(steering.branches.not_taken)
        if peers.agree(peers.new_key("epochs"), wants_to, any, _WAIT_SECONDS):
            _skip_epochs(loop, skipped, steps_per_epoch)
            steering.departures.record(Departure.JUMP, "skipped to Lightning's last epochs")
        else:
            loop.max_epochs, loop.min_epochs = end, None


def _skip_epochs(loop: Any, count: int, steps_per_epoch: float) -> None:
    for counts in (loop.epoch_progress.current, loop.epoch_progress.total):
        vars(counts).update({stage: number + count for stage, number in vars(counts).items()})
    # From Lightning 2 on, `global_step` is one of these two counts. A stream's length is unknown.
    if hasattr(epoch := loop.epoch_loop, "manual_optimization") and math.isfinite(steps_per_epoch):
        automatic = epoch.automatic_optimization.optim_progress.optimizer.step
        for steps in (automatic, epoch.manual_optimization.optim_step_progress):
            steps.total.completed += count * int(steps_per_epoch)
