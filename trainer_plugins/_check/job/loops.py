"""Cuts the loops that are not a `Trainer`'s, by counts alone and never by the clock."""

import ast
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING

from torch.optim.optimizer import register_optimizer_step_post_hook

from ... import _peers
from ..._base.foreign import Function
from ..._base.frames import frames, package_of
from ..._base.groups import world_size
from ..._base.notes import note
from ..._base.patching import Patches
from ..._cut.evaluation import WHOLE_UP_TO
from ..._torch_compat import RUN_BACKWARD
from ...simulator._interface import collectives_so_far, counts, work_so_far
from ..messages import Settings
from .coverage import CoverageLog
from .departures import Departures
from .evaluations import Evaluations
from .later import lightning
from .later.counters import counters_of, steady_counters
from .later.loop_source import Running, running_loops
from .later.reading import TRAINERS, is_iterating, is_ready_for_the_end, reach_of
from .later.steering import Steering
from .rows.passes import Pass, Stack, is_making_a_batch, length_of
from .rows.reader import Rows

if TYPE_CHECKING:
    from .sizing.growth import Growth

_LONGEST_ACCUMULATION = 256  # backward passes, after which we take it that no optimizer will step
# Work past --steps, in about the seconds that a laptop takes for it.
_CHEAP_STEPS, _TO_END_BY_ITSELF, _TO_BE_STOPPED = 1.5, 4, 10
_MOST_CHEAP_STEPS, _MOST_STEPS_ON_RANKS = 1000, 10


@dataclasses.dataclass
class _Start:
    """The counts at which a pass over a loader began."""

    steps: int
    backwards: int
    kernels: int
    forwards: int
    collectives: int
    growth: "Growth | None"
    begun_in: list[ast.AST]  # the user's loops that were running
    ahead: int | None = None  # batches that its reader holds beyond the one that runs
    lines: list[tuple[CodeType, range]] | None = None  # of the user's loops around it
    is_for: bool = False  # whether the first of those reads it


class Loops:
    """Ends a pass over a DataLoader early, and leaves any other loop that trains.

    Calls `stop` for one that it cannot leave. `is_taken` tells the passes that are a trainer's.
    """

    def __init__(
        self,
        settings: Settings,
        rows: Rows,
        coverage: CoverageLog,
        departures: Departures,
        watch_growth: "Callable[[], Growth] | None",
        *,
        is_taken: Callable[[Pass], bool],
        stop: Callable[[], None],
    ) -> None:
        self._watch_growth, self._is_taken = watch_growth, is_taken
        self._settings, self._rows, self._coverage = settings, rows, coverage
        self._departures, self._stop, self._steering = (
            departures,
            stop,
            Steering(departures, self._has_more),
        )
        self._starts: weakref.WeakKeyDictionary[Pass, _Start] = weakref.WeakKeyDictionary()
        self._by_optimizer: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.restart()

    def install(self, patches: Patches) -> None:
        self._evaluations = Evaluations(patches, self._on_evaluate, self._on_forward)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)
        patches.wrap(*RUN_BACKWARD, self._backward)
        patches.on_undo(self.finish)

    def restart(self) -> None:
        self._steps = self._backwards = self._planned = 0
        self._done_at: tuple[float, int] | None = None  # the work and steps at which --steps ended
        self._by_optimizer.clear()

    def finish(self) -> None:
        self._steering.forget()

    def _on_evaluate(self) -> None:
        if not (self._coverage.now.evaluated or _is_in_a_trainer()):  # which says so itself
            self._coverage.update(evaluated=True)

    def _on_forward(self) -> None:
        for current in list(self._rows.recent)[-1:]:
            start = self._starts.get(current)
            # A data set may call modules too, as torchvision's transforms are.
            if start and start.ahead is None and not is_making_a_batch(frames()):
                start.ahead = current.count - 1
                # A loop that does not run the model is in a helper that only reads.
                running = [(loop.frame.f_code, loop.lines) for loop in running_loops()]
                start.is_for &= all(lines in running for lines in (start.lines or [])[:1])
                start.lines = [lines for lines in start.lines or () if lines in running]

    def _after_step(self, optimizer: object, args: object, kwargs: object) -> None:
        if _is_in_a_trainer():
            return
        self._by_optimizer[optimizer] = self._by_optimizer.get(optimizer, 0) + 1
        # Of two optimizers that take turns, as in a GAN, one counts.
        if optimizer is next(iter(self._by_optimizer)) or self._by_optimizer[optimizer] > max(
            count for other, count in self._by_optimizer.items() if other is not optimizer
        ):
            self._steps = self._departures.steps = self._steps + 1
            self._coverage.on_step(is_later=self._steps > self._settings.steps)
            if self._steps == 2:
                self._planned = self._count_real_steps()
            if self._steps >= self._settings.steps:
                self._steer()

    def planned_steps(self) -> int:
        """At least so many, or 0 if the source of the loops does not tell."""
        return self._planned

    def _count_real_steps(self) -> int:
        loops = [
            loop
            for loop in running_loops()
            if not isinstance(getattr(loop.node, "iter", None), ast.List | ast.Tuple)
        ]
        passes = max(self._backwards / self._steps, 1)
        steps = math.prod(self._laps(loop) or 1 for loop in loops[:2]) / passes
        for loop in loops:
            for name, now in counters_of(loop).items():
                steps = min(steps, loop.exit_at(name, now) / (1 if now <= self._steps else passes))
        return int(steps) if loops and steps < math.inf else 0

    def _backward(self, original: Function, *args: object, **kwargs: object) -> object:
        self._departures.has_started = self._departures.has_learnt = True
        if not _is_in_a_trainer():
            self._backwards += 1
            if not self._steps and self._backwards > _LONGEST_ACCUMULATION * self._settings.steps:
                self._steer()
        return original(*args, **kwargs)

    def _has_spent(self, work: float, steps_on_ranks: int) -> bool:
        """Ranks do different work, and so must go by their steps."""
        if self._done_at is None:
            return False
        steps = self._steps + self._backwards * (not self._steps) - self._done_at[1]
        if _peers.has_peers():
            return steps >= steps_on_ranks
        return work_so_far() - self._done_at[0] >= work

    def _steer(self) -> None:
        """Called at each step from the last of --steps on."""
        done_at = work_so_far(), self._steps + self._backwards * (not self._steps)
        self._done_at = self._done_at or done_at
        if self._has_more():
            self._done_at = done_at[0] - _CHEAP_STEPS, done_at[1]
            return
        if not self._has_spent(_TO_END_BY_ITSELF * (not self._settings.is_full_size), 2):
            return
        every = running_loops()
        loops = list(filter(self._may_leave, every))
        if not loops and every and self._pass_of(every[0]):
            return  # the cut of that pass ends it
        if not self._settings.is_gentle:
            self._enter_branches(loops)
            are_left = [self._steering.leave(loop) for loop in loops]
            if all(are_left) and (loops or lightning.running_trainer()):
                self._departures.training_counts |= {self._steps + n for n in range(3)} - {1, 2}
                self._coverage.update(cut=True)
                return
        if self._has_spent(_TO_BE_STOPPED, _MOST_STEPS_ON_RANKS):
            self._stop()

    def _active(self) -> list[tuple[Pass, _Start]]:
        return [
            (p, self._starts[p]) for p in self._rows.recent if p in self._starts and not p.has_ended
        ]

    def _has_more(self) -> bool:
        return any(current.has_more for current, _ in self._active())

    def _pass_of(self, loop: Running) -> Pass | None:
        """The one that this `for` loop reads."""
        own = [(loop.frame.f_code, loop.lines)]
        return next((p for p, s in self._active() if s.is_for and (s.lines or [])[:1] == own), None)

    def _may_leave(self, loop: Running) -> bool:
        """Not one over a loader, which we end, nor one over a short list, such as of phases."""
        return self._pass_of(loop) is None and loop.length() > 3

    def _laps(self, loop: Running) -> float | None:
        """None if that is not known."""
        current = self._pass_of(loop)
        laps = min(loop.length(), (current and length_of(current.loader)) or math.inf)
        is_endless = isinstance(loop.node, ast.While) or "count(" in ast.unparse(loop.node.iter)
        return laps if laps < math.inf or is_endless else None

    def _enter_branches(self, loops: list[Running]) -> int:
        """Returns the laps that this takes. A counter is set as far as the real run takes it."""
        needed, every = 0, running_loops()
        steps = self._steps - max((start.steps for _, start in self._active()), default=0)
        for loop in loops:
            own, outer = loop.own_counter(), every[every.index(loop) :]
            laps, lasts = [self._laps(other) for other in outer], dict[str, float | None]()
            steady = steady_counters(loop, steps or self._steps)
            for name, now in counters_of(loop).items():
                is_own = own is not None and name == ast.unparse(own)
                # Any other counts at least the optimizer's steps.
                passes = max(self._backwards / max(self._steps, 1), 1)
                most = laps[0] if is_own else laps[0] and math.prod(n or 1 for n in laps) / passes
                end = min(other.exit_at(name, now) for other in outer)
                is_known = name in steady and (most or end < math.inf)
                lasts[name] = min(most or math.inf, end) - 1 if is_known else None
            needed = max(needed, self._steering.enter_branches(loop, lasts))
        return needed

    def begin(self, current: Pass) -> None:
        self._departures.has_started = True
        if not self._is_taken(current):
            marks = counts.kernels, self._evaluations.forwards, collectives_so_far()
            growth = self._watch_growth() if self._watch_growth else None
            self._starts[current] = start = _Start(
                self._steps,
                self._backwards,
                *marks,
                growth,
                [loop.node for loop in running_loops()],
            )
            current.plan.is_own = True
            current.running = functools.partial(self._running, weakref.proxy(current), start)

    def _running(self, current: Pass, start: _Start, stack: Stack) -> int | None:
        lines = {frame.f_code: line for frame, line in stack}
        around = (lines[code] in span for code, span in start.lines or () if code in lines)
        is_inside = next(around, not current.has_ended and not start.lines)
        if not is_inside or self._steering.was_in_a_branch(stack):
            return None
        if lightning.is_between_batches([frame for frame, _ in stack]):  # it ends no pass
            return None
        return current.count - 1 - (0 if current.has_ended else start.ahead or 0)

    def before_a_batch(self, current: Pass) -> None:
        if (start := self._starts.get(current)) is None or current.tail is not None:
            return
        if start.lines is None:
            loops = running_loops()
            start.lines = [(loop.frame.f_code, loop.lines) for loop in loops]
            start.is_for = bool(loops) and is_iterating(loops[0].frame)
        if start.growth:
            start.growth.tick()
        if current.beside:  # another may cut it, and cannot see how it is read
            current.plan.ends = bool(is_ready_for_the_end())
        if current.count == length_of(current.loader):
            return
        current.plan.is_training = self._backwards > start.backwards or not current.count
        steps, passes = self._steps - start.steps, self._backwards - start.backwards
        current.plan.per_step = max(round((current.count - (start.ahead or 0)) / max(steps, 1)), 1)
        if steps:  # a later pass, as in a second epoch, takes one step
            is_done = self._steps >= self._settings.steps and not self._are_steps_cheap(start)
        elif passes:
            is_done = current.count >= _LONGEST_ACCUMULATION
        else:  # an evaluation, unless it never uses the device
            if self._evaluations.forwards > start.forwards:
                self._on_evaluate()
            is_long = current.count >= max(WHOLE_UP_TO, self._settings.steps)
            is_done = is_long and counts.kernels > start.kernels and not self._settings.is_gentle
        if is_done and start.growth:
            is_done = not start.growth.needs_more(_skipped(current))
        if is_done and (ends := is_ready_for_the_end()) is not None and (ends or passes):
            self._cut(current, start, ends)

    def _are_steps_cheap(self, start: _Start) -> bool:
        is_first = start.steps < self._settings.steps
        if not (self._settings.takes_cheap_steps and is_first) or self._steps >= _MOST_CHEAP_STEPS:
            return False
        return not self._has_spent(_CHEAP_STEPS, 0)

    def _cut(self, current: Pass, start: _Start, ends: bool) -> None:
        plan, trainer, own = current.plan, lightning.running_trainer(), start.lines or ()
        loops = [loop for loop in running_loops() if (loop.frame.f_code, loop.lines) in own]
        plan.ends, plan.step_size = ends, int(plan.per_step)
        plan.is_in_lockstep = collectives_so_far() > start.collectives
        plan.reach = (
            lightning.reach_of(trainer)
            if trainer
            else reach_of(loops, start.begun_in, current.count)
        )
        if plan.reach <= current.count:
            return
        if plan.is_training and not self._settings.is_gentle:
            plan.pauses = [0] * max(self._enter_branches(loops), plan.is_in_lockstep)
        if trainer and trainer.training:  # it decides to validate only as a batch ends
            plan.pauses = plan.pauses or [0]
        others = [p for p in current.beside if current in p.beside and p in self._starts]
        for other in others:
            other.plan = dataclasses.replace(plan, ends=other.plan.ends)
        self._rows.cut(current, *others)
        batches = current.count + len(current.tail or ())
        if trainer and trainer.training:
            lightning.shorten(trainer, batches)
        if start.growth:
            start.growth.extend(_skipped(current))
        later = (
            current.source.rows_at(p) or [None] * current.first_size
            for p in current.tail or ()
            if p is not None
        )
        rows = sum(len(given.rows) for given in current.delivered) + sum(map(len, later))
        rows += (current.tail or []).count(None) * current.first_size
        sizes = {batches, rows, rows * world_size()} - {1, 2}
        if not plan.is_training:  # the job may fill an array that has a place for every row
            sizes |= {length_of(current.loader.dataset) or rows} - {1, 2}
        counted = "training_counts" if plan.is_training else "evaluation_counts"
        getattr(self._departures, counted).update(sizes)
        self._departures.has_cut_training |= plan.is_training
        note("a loop over a DataLoader ends early")
        self._coverage.update(cut=True)


def _skipped(current: Pass) -> float:
    length = min(current.source.length or length_of(current.loader) or math.inf, current.plan.reach)
    return max(length - current.count - len(current.tail or ()), 0)


def _is_in_a_trainer() -> bool:
    codes = (frame.f_code for frame in frames())
    return any(c.co_name == "train" and package_of(c.co_filename) in TRAINERS for c in codes)
