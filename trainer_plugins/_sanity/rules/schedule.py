"""Finds a schedule that never moves, hardly moves, or is over long before the run is."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from trainer_plugins._core.findings.finding import counted
from trainer_plugins._core.findings.site import Site
from trainer_plugins._core.frames import PLUMBING, calling_package, is_stock
from trainer_plugins._core.ranks import launched_ranks

from .rule import Rule, Run

_FIRST_STEPS = 20  # whose ticks give the pace
_LITTLE = 0.1  # of a warm-up
_SAMPLES = 64  # of the rate, over the run
_MUCH = 0.25  # of the run. Rounding alone may leave a correct schedule a few steps short.


@dataclasses.dataclass
class WatchedScheduler:
    """A scheduler, with its count of ticks and its optimizer's rates at each first step."""

    scheduler: Callable[[], Any]
    site: Site
    optimizer: int
    factors: list[Callable[[int], float]]  # a LambdaLR's, one for each group
    first_rates: list[float]
    ticks: list[int] = dataclasses.field(default_factory=list)
    rates: list[list[float]] = dataclasses.field(default_factory=list)
    has_jumped: bool = False  # whether a rehearsal has skipped steps, which ends that record
    last_tick: int = 0
    last_rates: list[float] = dataclasses.field(default_factory=list)
    has_moved: bool = False  # whether the rates have ever changed, by whatever means
    is_by_hand: bool = True  # the user's code steps its optimizer, and no library's loop does
    has_updated: bool = False  # in this step of a trainer, in which ZeRO updates several times

    def made_with(self, keyword: str) -> int:
        """Returns an argument of one of transformers' schedules, or 0 for any other."""
        values = {getattr(factor, "keywords", {}).get(keyword) for factor in self.factors}
        return (values.pop() or 0) if len(values) == 1 else 0

    @property
    def length(self) -> int:
        return self.made_with("num_training_steps")


def watch_scheduler(scheduler: Any, site: Site) -> WatchedScheduler:
    optimizer, state = id(_base_of(scheduler.optimizer)), vars(scheduler)
    factors, rates = state.get("lr_lambdas", []), state.get("base_lrs", [])
    return WatchedScheduler(weakref.ref(scheduler), site, optimizer, factors, rates)


def _base_of(optimizer: Any) -> Any:
    """Returns the optimizer inside accelerate's and DeepSpeed's wrappers."""
    while (inner := vars(optimizer).get("optimizer")) not in (None, optimizer):
        optimizer = inner
    return optimizer


class Schedule(Rule):
    """Records each scheduler's ticks in the first steps, and works out where its rate will end.

    A trainer's steps are known. The user's own code may renew a schedule, leave it or end the run,
    so there we go by the count that the scheduler has reached when a rehearsal is over.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.known: list[WatchedScheduler] = []
        self._ticked: set[int] = set()  # the ids of the optimizers of which any schedule has

    def begin(self) -> None:
        scheduler = getattr(self.run.trainer, "lr_scheduler", None)
        scheduler = getattr(scheduler, "scheduler", scheduler)
        if hasattr(scheduler, "last_epoch") and hasattr(scheduler, "optimizer"):
            self.known.append(watch_scheduler(scheduler, Site.of_caller()))

    def on_count(self, scheduler: Any) -> None:
        """A scheduler has set its `last_epoch`, perhaps before it has an optimizer."""
        if "optimizer" in vars(scheduler) and (scheduler.last_epoch or 0) > 0:
            self._ticked.add(id(_base_of(scheduler.optimizer)))
            for known in self.known:
                if known.scheduler() is scheduler:
                    known.last_tick = scheduler.last_epoch

    def after_update(self, optimizer: Optimizer) -> None:
        for known in self.known:
            is_due = known.optimizer == id(optimizer) and not known.has_updated
            if is_due and (scheduler := known.scheduler()) is not None:
                rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
                known.has_moved |= known.last_rates not in ([], rates)
                known.has_updated = self.run.trainer is not None
                known.last_tick, known.last_rates = scheduler.last_epoch, rates
                known.has_jumped |= self.run.context.has_jumped()
                if len(known.ticks) < _FIRST_STEPS and not known.has_jumped:
                    known.ticks.append(known.last_tick)
                    known.rates.append(rates)
                    known.is_by_hand &= calling_package(beyond=PLUMBING) is None

    def after_step(self) -> None:
        for known in self.known:
            known.has_updated = False

    def finish(self) -> None:
        for known in self.known:
            is_alone = sum(other.optimizer == known.optimizer for other in self.known) == 1
            if is_alone and len(known.ticks) > 1:
                self._judge_the_pace(known)

    def _judge_the_pace(self, known: WatchedScheduler) -> None:
        paces = {after - before for before, after in itertools.pairwise(known.ticks)}
        pace = max(paces)
        if not (pace > 0 and paces <= {0, pace} and known.ticks[-1] > known.ticks[-2]):
            return
        if 0 in paces and (pace == 1 or len(set(known.ticks)) < 3):  # a tick for each epoch
            return
        steps = self._steps_of(known, pace)
        if not steps or (end := self._end_of(known, steps * pace, pace)) is None:
            return
        cause, fix = "it is made for fewer steps than the run has", "give it the run's steps"
        if pace == launched_ranks() > 1:
            cause = f"it ticks {pace} times a step, once for each rank, and is made for one tick"
            fix = (
                "multiply its steps and its warm-up by accelerator.num_processes, or pass "
                "step_scheduler_with_optimizer=False to Accelerator"
            )
        elif pace > 1:
            cause = f"it ticks {pace} times a step, and is made for one tick"
            fix = "call scheduler.step() only where optimizer.step() is called"
        problem = f"the schedule reaches rate 0 at step {end // pace:,} of {steps:,}: {cause}"
        self.run.find(known.site, "schedule", problem, fix)

    def _steps_of(self, known: WatchedScheduler, pace: int) -> int:
        """Returns the steps that the real run takes under this schedule, or 0 if unknown."""
        context, seen = self.run.context, known.last_tick // pace
        if self.run.trainer is not None and not known.has_jumped:
            return context.planned_steps()
        return min(seen, context.planned_steps()) if context.may_end_sooner() else seen

    def judge_at_the_end(self) -> None:
        """Only a job that has run to its last line shows that it never does something."""
        stepped = {known.site for known in self.known if not self._is_still(known)}
        for known in (x for x in self.known if len(x.ticks) > 1 and x.is_by_hand):
            if known.site not in stepped and self._should_move(known):
                self.run.find(
                    known.site,
                    "schedule",
                    "the schedule is never stepped, so the rate stays at its first value",
                    "call scheduler.step() after optimizer.step(), or after each epoch",
                )
            elif self._hardly_warms_up(known):
                self.run.find(
                    known.site,
                    "schedule",
                    f"the rate never leaves its warm-up: the schedule is made for {known.length:,} "
                    f"steps, and ticks only {counted(known.last_tick, 'time')}",
                    "call scheduler.step() after each optimizer.step(), and not after each epoch",
                )

    def _is_still(self, known: WatchedScheduler) -> bool:
        return not (known.has_moved or known.last_tick or known.optimizer in self._ticked)

    def _hardly_warms_up(self, known: WatchedScheduler) -> bool:
        is_for_steps = 0 < known.length * (1 - _MUCH) <= self.run.context.planned_steps()
        is_early = 0 < known.last_tick < known.made_with("num_warmup_steps") * _LITTLE
        is_low = max(known.last_rates) < max(known.first_rates, default=0) * _LITTLE
        return is_for_steps and is_early and is_low and len(set(known.ticks)) == 1

    def _should_move(self, known: WatchedScheduler) -> bool:
        return not known.factors or len(set(self._highest_rates(known, [0, 1, 10**3, 10**6]))) > 1

    def _highest_rates(self, known: WatchedScheduler, ticks: list[int]) -> list[float]:
        """Returns any group's highest rate at each tick, or [] if the schedule cannot be asked."""
        factors = known.factors
        if not factors or not (self.run.context.may_call_the_job or all(map(is_stock, factors))):
            return []

        def rates_at(tick: int) -> list[float]:
            pairs = zip(known.first_rates, factors, strict=True)
            return [float(rate * factor(tick)) for rate, factor in pairs]

        try:
            highest = [max(rates_at(tick)) for tick in ticks]
            # A function that keeps state no longer gives the rates that the run has had.
            again = list(map(rates_at, known.ticks))
        except (LookupError, ArithmeticError, ValueError):  # It has no rate for that tick.
            return []
        return highest if again == known.rates else []

    def _end_of(self, known: WatchedScheduler, ticks: int, pace: int) -> int | None:
        """The tick at which every group's rate is 0 for good, if much of the run comes after it."""
        if known.length and known.length <= ticks * (1 - _MUCH) and pace > 1:
            return known.length if self._highest_rates(known, [known.length]) == [0] else None
        points = [ticks * sample // _SAMPLES for sample in range(_SAMPLES)]
        rates = self._highest_rates(known, points)
        moving = max((number for number, rate in enumerate(rates) if rate), default=_SAMPLES)
        ends_early = moving + 1 <= _SAMPLES * (1 - _MUCH)
        return (known.length or points[moving + 1]) if ends_early else None
