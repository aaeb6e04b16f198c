"""Lets the steering drive Lightning's loops over epochs and batches, as it drives the user's."""

import contextlib
import functools
import math
import sys
from collections.abc import Generator, Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from trainer_plugins._core import upstream
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import frames, owner_of, package_of
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import StandIn

from ..messages import Departure
from .later.comparisons import Site
from .later.loop import Loop, LoopSite
from .later.steering import Steering

if TYPE_CHECKING:
    from .rows.passes import Stack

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


class _WrappedLoop(Loop):
    """A loop inside the call that `frame` wraps."""

    prefetched = 1  # Lightning looks ahead in a stream, to know its last batch.

    def holds(self, stack: "Stack") -> bool:
        return any(frame.f_code is self._code for frame, _ in stack)


class Fits:
    """Makes a `Loop` of the epochs of each `fit()`, and one of the batches of each epoch.

    After a jump it raises Lightning's own counts. Lightning then validates, saves and stops where
    the real run does.
    """

    def __init__(self, steering: Steering) -> None:
        self._steering = steering
        self._epochs: Loop | None = None
        self._batches: tuple[object, Iterator[object]] | None = None  # a fetcher, and its items

    def stand_ins(self) -> Iterator[StandIn]:
        table: dict[str, Function] = {
            upstream.LIGHTNING_FIT: self._fit,
            upstream.LIGHTNING_BEGIN_EPOCH: self._begin_epoch,
            upstream.LIGHTNING_EPOCH: self._epoch,
            upstream.LIGHTNING_FETCH: self._fetch,
        }
        for target, around in table.items():
            for name in (target, target.replace("lightning.pytorch", "pytorch_lightning")):
                yield StandIn(name, around, is_optional=True)

    def _fit(self, run: Function, fit: Any) -> object:
        site = LoopSite("Lightning's fit()", 0, 0, name="_", has_exit=fit.max_steps > 0)
        with Patches() as patches, _WrappedLoop(self._steering, site, sys._getframe()) as loop:
            patches.set(self, "_epochs", loop)
            return run(fit)

    def _begin_epoch(self, begin: Function, fit: Any) -> object:
        loop, trainer = self._epochs, fit.trainer
        assert loop is not None
        loop.iteration = trainer.current_epoch
        steps_per_epoch = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
        loop.length = fit.max_epochs if fit.max_epochs >= 0 else math.inf
        if fit.max_steps > 0 and math.isfinite(steps_per_epoch):
            loop.length = min(loop.length, math.ceil(fit.max_steps / steps_per_epoch))
        # Epochs that were cut and not steered would not come to max_steps.
        is_cut = Departure.STEPS in self._steering.departures.made
        is_over = is_cut and loop.iteration >= loop.length
        if is_over or (loop.pace is not None and not self._steering.begin_iteration(loop)):
            raise StopIteration  # Lightning then ends the fit.
        skipped = loop.iteration - trainer.current_epoch
        for counts in (fit.epoch_progress.total, fit.epoch_progress.current):
            _raise_all(counts, skipped)
        self._catch_up(fit.epoch_loop)
        self._ask_for_validation(trainer.current_epoch, trainer.check_val_every_n_epoch)
        return begin(fit)

    def _epoch(self, run: Function, epoch: Any, fetcher: Any) -> object:
        with Patches() as patches:
            batches = self._steered(epoch, fetcher, sys._getframe())
            patches.on_undo(batches.close)
            patches.set(self, "_batches", (fetcher, batches))
            return run(epoch, fetcher)

    def _fetch(self, fetch: Function, fetcher: object) -> object:
        if self._batches is None or self._batches[0] is not fetcher:
            return fetch(fetcher)
        return next(self._batches[1])

    def _steered(self, epoch: Any, fetcher: Any, frame: FrameType) -> Generator[Any, None, None]:
        """Yields an epoch's batches, and moves Lightning to the index that each one stands for."""
        trainer, progress = epoch.trainer, epoch.batch_progress
        first, fetch = progress.current.ready, type(fetcher).__next__.__wrapped__
        loop = _WrappedLoop(self._steering, LoopSite("Lightning's epoch", 0, 0, name="_"), frame)
        steps = trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf
        left = trainer.num_training_batches - first
        loop.length = min(left, steps * trainer.accumulate_grad_batches)
        with contextlib.closing(loop.items(iter(functools.partial(fetch, fetcher), None))) as items:
            for item in items:
                index = first + loop.iteration
                if loop.feed and (source := loop.feed.source).tail is not None:
                    taken = loop.iteration + 1 - loop.ahead
                    fetcher.done = taken >= source.head + len(source.tail)
                    if fetcher.done and loop.length < math.inf:  # It validates at the last index.
                        index = first + int(loop.length) - 1
                if fetcher.done:  # Lightning asks for no further item.
                    loop.note_the_end(loop.iteration + 1)
                _raise_all(progress.current, index - progress.current.ready)
                self._catch_up(epoch)
                counted = progress.current if trainer.check_val_every_n_epoch else progress.total
                self._ask_for_validation(counted.ready, trainer.val_check_batch)
                yield item
                del item

    def _catch_up(self, epoch: Any) -> None:
        """`global_step` is one of the two optimizations' counts."""
        automatic = epoch.automatic_optimization.optim_progress.optimizer.step
        manual = epoch.manual_optimization.optim_step_progress
        for progress in (epoch.batch_progress, automatic, manual):
            for stage in vars(progress.total):
                self._steering.counting.raise_attribute(progress.total, stage)
        self._steering.counting.raise_attribute(epoch, upstream.LIGHTNING_LOGGED_STEP)

    def _ask_for_validation(self, done: int, period: float | None) -> None:
        if self._steering.thread.nest and type(period) is int:
            self._steering.ask(Site("fit", None, f"(v[0] + 1) % {period} == 0", ("",)), [done])

    def shorten_if_not_steered(self, trainer: Any, batches: int) -> None:
        """Lightning 1 has other loops. It validates after the cut, and stops after two epochs."""
        if self._epochs is None:
            trainer.val_check_batch = batches if trainer.val_check_batch != math.inf else math.inf
            end, fit = 1 + (trainer.check_val_every_n_epoch or 1), trainer.fit_loop
            end = max(end, trainer.current_epoch + 1)
            fit.max_epochs = end if fit.max_epochs in (None, -1) else min(end, fit.max_epochs)
            fit.min_epochs = None


def _raise_all(counts: object, rise: int) -> None:
    vars(counts).update({stage: number + rise for stage, number in vars(counts).items()})
