"""Cuts the loops that are not a `Trainer`'s, by counts alone and never by the clock."""

import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import is_grad_enabled, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainer_plugins._core import peers
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import frames
from trainer_plugins._core.notes import detail
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.stand_ins import install, stand_ins_for
from trainer_plugins._core.torch_compat import CONVERT_TENSORS, RUN_BACKWARD
from trainer_plugins._core.upstream import LOADER_NEXT
from trainer_plugins.simulator._interface import collectives_so_far, counts, work_so_far

from ...cut.evaluation import WHOLE_UP_TO
from ..messages import Departure, Settings
from . import lightning
from .coverage import CoverageLog
from .evaluations import Evaluations
from .hand_updates import HandUpdates
from .later.loop import Loop
from .later.readers import Readers
from .later.reading import is_in_a_trainer, is_ready_for_the_end
from .later.steering import Steering
from .rows.passes import Pass, PassPlan, Stack, is_making_a_batch
from .rows.queues import Queues
from .rows.reader import Rows
from .slow_evaluations import SlowEvaluations

if TYPE_CHECKING:
    from .sizing.growth import Growth

# Methods of libraries that raise a count which the job may read, each with that count's attribute.
_COUNTING = {
    "torch.optim.lr_scheduler:LRScheduler.step": "last_epoch",
    "tqdm.std:tqdm.update": "n",
    "deepspeed:DeepSpeedEngine.step": "global_steps",
}
_START = "_start"  # on each pass that a loop of the user's reads
_LONGEST_ACCUMULATION = 256  # backward passes, after which we take it that no optimizer will step
# Work past --steps, in about the seconds that a laptop takes for it.
_CHEAP_STEPS, _TO_END_BY_ITSELF, _TO_BE_STOPPED = 1.5, 4, 10
_SERIES_WORK, _SERIES_STEPS = 10, 40  # for a series' later items, for each of --steps
_MAX_CHEAP_STEPS, _MAX_STEPS_ON_RANKS, _ON_HOST = 1000, 10, 10


@dataclasses.dataclass
class _Start:
    """The counts at which a pass over a loader began."""

    steps: int
    backwards: int
    kernels: int
    forwards: int
    collectives: int
    work: float
    growth: "Growth | None"
    readers: Readers


class Loops:
    """Cuts the training and evaluation loops that are not a `Trainer`'s.

    It counts optimizer steps, backward passes and the simulator's work. From those it tells whether
    a pass over a DataLoader trains or evaluates, and cuts the pass once it has done enough. It also
    tells the steering when a loop with no loader may end. A loop in a library cannot be steered, so
    `stop` ends the job there. `is_taken` says whether a pass belongs to a trainer.
    """

    def __init__(
        self,
        settings: Settings,
        rows: Rows,
        coverage: CoverageLog,
        steering: Steering,
        watch_growth: "Callable[[], Growth] | None",
        *,
        is_taken: Callable[[Pass], bool],
        stop: Callable[[], None],
    ) -> None:
        self._watch_growth, self._is_taken, self._stop = watch_growth, is_taken, stop
        self._settings, self._rows, self._coverage = settings, rows, coverage
        self._steering, self._departures = steering, steering.departures
        self.queues = Queues(steering)
        self._slow = SlowEvaluations(settings, coverage, steering)
        self._fits = lightning.Fits(steering)
        steering.is_due, steering.count_collectives = self._is_due, collectives_so_far
        steering.watch_growth = watch_growth
        steering.series.is_affordable = self._is_a_series_affordable
        self._series_at = weakref.WeakKeyDictionary[Loop, tuple[float, int]]()  # by outermost loop
        self._by_optimizer: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.restart()

    def install(self, patches: Patches) -> None:
        self._evaluations = Evaluations(
            patches,
            on_forward=self._on_forward,
            on_eval_mode=self._slow.on_eval_mode,
            on_evaluate=self._on_evaluate,
        )
        patches.enter(register_optimizer_step_post_hook(self._after_step))
        patches.wrap(*RUN_BACKWARD, self._backward)
        patches.wrap(*CONVERT_TENSORS, self._move)
        self.queues.install(patches)
        install(patches, self._fits.stand_ins())
        ticks = {target: functools.partial(self._tick, name) for target, name in _COUNTING.items()}
        install(patches, stand_ins_for(ticks | {LOADER_NEXT: self._next_batch}))

    def restart(self) -> None:
        self._steps = self._backwards = self.planned_steps = 0  # at least so many, if known
        self._done_at: tuple[float, int] | None = None  # the work and steps at which --steps ended
        self._iteration_at = self._progress()  # when a training loop last began an iteration
        self._by_optimizer.clear()
        self._hand_updates = HandUpdates()

    def _tick(
        self, name: str, method: Function, owner: object, /, *args: object, **kwargs: object
    ) -> object:
        self._steering.counting.raise_attribute(owner, name)
        return method(owner, *args, **kwargs)

    def _next_batch(self, original: Function, iterator: object) -> object:
        """A data set's own counts and branches follow its rows, and not the loop's iterations."""
        self._steering.thread.progress += 1
        with Patches() as patches:
            patches.set(self._steering.thread, "listens", False)
            return original(iterator)

    def _move(
        self, original: Function, module: nn.Module, *args: object, **kwargs: object
    ) -> object:
        if not self._steering.thread.nest:
            return original(module, *args, **kwargs)
        before = _count_on_the_host(module)
        result = original(module, *args, **kwargs)
        if (after := _count_on_the_host(module)) != before:
            self._steering.on_move(to_the_host=after > before)
        return result

    def _on_evaluate(self) -> None:
        if not (self._coverage.now.evaluated or is_in_a_trainer()):  # which says so itself
            self._coverage.update(evaluated=True)

    def _on_forward(self, is_trained: bool) -> None:
        self._steering.thread.progress += is_trained
        for current in list(self._rows.recent)[-1:]:
            start = _start_of(current)
            # A data set may call modules too, as torchvision's transforms are.
            if start and start.readers.ahead is None and not is_making_a_batch(frames()):
                start.readers.note_the_first_forward()

    def _backward(self, original: Function, roots: Any, *args: object, **kwargs: object) -> object:
        self._departures.has_started = True
        self._coverage.update(trained=True)
        self._slow.on_backward()
        self._steering.thread.progress += 1
        if not is_in_a_trainer():
            if not self._by_optimizer and self._hand_updates.has_stepped(roots):
                self._steering.on_step()
                self._count_a_step()
            self._backwards += 1
            if not self._steps and self._backwards > _LONGEST_ACCUMULATION * self._settings.steps:
                self._steering.on_step()
                self._stop_if_endless()
        return original(roots, *args, **kwargs)

    def _after_step(self, optimizer: object, args: object, kwargs: object) -> None:
        if is_in_a_trainer():
            return
        self._steering.on_step(optimizer, is_its_first=optimizer not in self._by_optimizer)
        self._hand_updates = HandUpdates()  # This update is accounted for.
        self._by_optimizer[optimizer] = self._by_optimizer.get(optimizer, 0) + 1
        # Of two optimizers that take turns, as in a GAN, one counts.
        first, *_ = self._by_optimizer
        others = (count for other, count in self._by_optimizer.items() if other is not optimizer)
        if optimizer is first or self._by_optimizer[optimizer] > max(others):
            self._count_a_step()

    def _count_a_step(self) -> None:
        self._steps += 1
        self._coverage.on_step(is_later=self._steps > self._settings.steps)
        if self._steps == 3:  # The pace of its counters is known by now.
            self.planned_steps = self._count_real_steps()
        if self._steps >= self._settings.steps:
            self._stop_if_endless()

    def _count_real_steps(self) -> int:
        nest = [x for x in self._steering.thread.nest if not x.site.head.startswith(("[", "("))]
        if not (nest and (inner := nest[-1]).pace):
            return 0
        iterations = min(inner.length, inner.feed.end if inner.feed else math.inf)
        exit = inner.iteration + self._steering.iterations_until_exit(inner)
        for outer in nest[-2:-1]:
            if outer.length < math.inf and (exit < math.inf or not outer.site.has_exit):
                iterations *= outer.length
        iterations = min(iterations, exit)
        return int(iterations / (inner.pace.stride or 1)) if iterations < math.inf else 0

    def _progress(self) -> tuple[float, int]:
        return work_so_far(), self._steps or self._backwards

    def _has_spent(self, work: float, steps: int, since: tuple[float, int] | None) -> bool:
        """Whether that much work is done since then. Ranks differ in work, and so go by steps."""
        if since is None:
            return False
        if peers.has_peers():
            return self._progress()[1] - since[1] >= steps
        return work_so_far() - since[0] >= work

    def _has_more(self) -> bool:
        """Whether a survey's picks are still to run. Every epoch may have a short last batch."""
        surveyed = (p for p in self._rows.recent if _start_of(p) and p.survey)
        return any(p.has_more and not p.has_ended for p in surveyed)

    def _is_due(self) -> bool:
        self._iteration_at = self._progress()
        work = 0 if self._settings.is_full_size else _TO_END_BY_ITSELF
        # Only the device's work is counted, so a loop on the host goes by its steps.
        is_long_on_the_host = not counts.kernels and self._steps > self._settings.steps + _ON_HOST
        return (
            is_long_on_the_host or self._has_spent(work, 2, self._done_at)
        ) and not self._has_more()

    def _is_a_series_affordable(self) -> bool:
        since = self._series_at.setdefault(self._steering.thread.nest[0], self._progress())
        share = self._settings.steps
        return not self._has_spent(_SERIES_WORK * share, _SERIES_STEPS * share, since)

    def _stop_if_endless(self) -> None:
        """Called at each step from the last of --steps on."""
        work, steps = self._progress()
        self._done_at = self._done_at or (work, steps)
        if self._has_more():
            self._done_at = work - _CHEAP_STEPS, steps
        since = max(self._done_at, self._iteration_at)
        is_endless = self._has_spent(_TO_BE_STOPPED, _MAX_STEPS_ON_RANKS, since)
        # With fewer steps than this, a single iteration of the user's loop is simply slow.
        is_endless &= steps > self._iteration_at[1] + 2
        if is_endless and self._departures.may_leave_loops and not lightning.running_trainer():
            self._stop()

    def begin(self, current: Pass) -> None:
        self._departures.has_started = True
        if not self._is_taken(current):
            marks = counts.kernels, self._evaluations.forwards, collectives_so_far(), work_so_far()
            growth = self._watch_growth() if self._watch_growth else None
            readers = Readers(self._steering, current)
            vars(current)[_START] = _Start(self._steps, self._backwards, *marks, growth, readers)
            running = functools.partial(self._running, current, readers)
            current.follow(PassPlan(is_training=True, is_own=True), running)

    def _running(self, current: Pass, readers: Readers, stack: Stack) -> int | None:
        is_inside = readers.loops[0].holds(stack) if readers.loops else not current.has_ended
        if not is_inside or lightning.is_between_batches([frame for frame, _ in stack]):
            return None
        return current.count - 1 - (0 if current.has_ended else readers.ahead or 0)

    def before_a_batch(self, current: Pass) -> None:
        if (start := _start_of(current)) is None:
            return
        start.readers.note_a_read(is_early=self._steps <= start.steps + 1)
        if current.tail is not None:
            return
        if start.growth:
            start.growth.tick()
        if current.beside:  # another may cut it, and cannot see how it is read
            current.replan(ends=bool(is_ready_for_the_end()))
        # We can make up for a cut in another thread only where that fills a queue.
        is_apart = threading.get_ident() != self._evaluations.thread
        if current.count == current.length or (is_apart and not self.queues.is_fed_from(current)):
            return
        steps, passes = self._steps - start.steps, self._backwards - start.backwards
        per_step = max(round((current.count - (start.readers.ahead or 0)) / max(steps, 1)), 1)
        current.replan(is_training=passes > 0 or not current.count, per_step=per_step)
        spared = 0.0
        if steps:  # A later pass, as in a second epoch, runs until it shows which loop reads it.
            is_done = self._steps >= self._settings.steps and not self._are_steps_cheap(start)
            is_done &= steps > 1 or start.readers.outermost is not None
        elif passes:
            is_done = current.count >= _LONGEST_ACCUMULATION
        else:  # an evaluation, unless it never uses the device
            # A pipeline runs several batches forward before its first backward pass.
            is_near_the_end = current.count + 1 >= min(current.length, WHOLE_UP_TO)
            is_sure = (is_near_the_end or not is_grad_enabled()) and not is_apart
            if is_sure and self._evaluations.forwards > start.forwards:
                self._on_evaluate()
            is_long = current.count >= max(WHOLE_UP_TO, self._settings.steps)
            left = min(current.length, WHOLE_UP_TO) - current.count
            spared = self._slow.work_to_spare(current.place, start.work, current.count, left)
            is_done = (is_long or spared > 0) and counts.kernels > start.kernels
        kind = Departure.STEPS if current.plan.is_training else Departure.EVALUATION
        if not (is_done and self._departures.allows(kind)):
            return
        if start.growth and start.growth.needs_more(_skipped(current)):
            return
        if (ends := is_ready_for_the_end()) is not None and (ends or passes):
            self._cut(current, start, ends, kind)
            if spared and current.tail is not None:
                self._departures.spare(spared)

    def _are_steps_cheap(self, start: _Start) -> bool:
        is_first = start.steps < self._settings.steps
        if not (self._settings.takes_cheap_steps and is_first) or self._steps >= _MAX_CHEAP_STEPS:
            return False
        return not self._has_spent(_CHEAP_STEPS, 0, self._done_at)

    def _loop_that_reads_for_others(self, current: Pass, start: _Start) -> Loop | None:
        """Ranks that get their batches from this one have no pass, so steering must end it."""
        if not (current.plan.is_in_lockstep and self._departures.may_leave_loops):
            return None
        fed = next((x for x in start.readers.loops if x.pace and x.reads(current)), None)
        return None if peers.have_all_entered(current.key) else fed

    def _loop_over_epochs(self, current: Pass) -> Loop | None:
        """The loop around a training pass, if it has a last epoch or a count of steps ends it."""
        if len(nest := self._steering.thread.nest) < 2 or not current.plan.is_training:
            return None
        *_, epochs, batches = nest
        has_an_end = min(epochs.length, self._steering.iterations_until_exit(batches)) < math.inf
        return epochs if has_an_end else None

    def _cut_on_all_ranks(self, current: Pass, others: list[Pass]) -> None:
        """Ranks whose loaders differ may begin their epochs apart, and can then make no jump.

        The job is stopped there. In the command's next run, only the last epoch is uneven.
        """
        epochs, evens = self._loop_over_epochs(current), self._settings.evens_loaders
        if epochs and evens:
            epochs.needs_its_last = True
            current.replan(may_read_on=epochs.iteration == epochs.length - 1)
            if current.plan.may_read_on:  # Only a survey tells how long each rank's stream is.
                self._rows.forget_the_surveys()
        for other in others:
            other.replan(**vars(current.plan) | {"ends": other.plan.ends})
        self._rows.cut(current, *others)
        if epochs and not evens and current.agreed.lengths:
            self._coverage.update(is_uneven=True)
        if epochs and current.is_cut_alone and self._coverage.now.is_uneven:
            self._stop()

    def _cut(self, current: Pass, start: _Start, ends: bool, kind: Departure) -> None:
        trainer = lightning.running_trainer()
        current.replan(
            ends=ends,
            step_size=int(current.plan.per_step),
            is_in_lockstep=collectives_so_far() > start.collectives,
            reach=lightning.reach_of(trainer) if trainer else start.readers.reach(),
        )
        if current.plan.reach <= current.count:
            return
        fed = self._loop_that_reads_for_others(current, start)
        current.replan(has_a_last_step=current.plan.is_training, ends=ends and not fed)
        others = [p for p in current.beside if current in p.beside and _start_of(p)]
        self._cut_on_all_ranks(current, others)
        if fed:
            fed.detach()
        elif not current.is_cut_alone and (feed := start.readers.tie()):
            for each in (current, *others):
                each.holds_back = feed.holds_back
        if trainer and trainer.training:
            self._fits.shorten_if_not_steered(trainer, current.count + len(current.tail or ()))
        # A training loop of the user's extends its growth as it jumps.
        if start.growth and not ((reader := start.readers.outermost) and reader.growth):
            start.growth.extend(_skipped(current))
        role = "training" if current.plan.is_training else "evaluation"
        self._departures.record(kind, f"cut the {role} loop at {current.place} short")
        detail("a loop over a DataLoader ends early")
        self._coverage.update(cut=True)


def _start_of(current: Pass) -> _Start | None:
    return vars(current).get(_START)


def _count_on_the_host(module: nn.Module) -> int:
    """Counts a module's own tensors. A subclass's `parameters()` may take no `recurse`."""
    listings = nn.Module.named_parameters, nn.Module.named_buffers
    return sum(t.is_cpu for listing in listings for _, t in listing(module, recurse=False))


def _skipped(current: Pass) -> float:
    return max(min(current.length, current.plan.reach) - current.count - len(current.tail or ()), 0)
