"""A schedule that never moves, or that is over long before the run is."""

import dataclasses
import re
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .._base.frames import PLUMBING, frames, package_of
from .._findings.site import Site, source_line
from .subject import Run, Subject

_SAMPLES = 64  # of the rate, over the run
_MUCH = 0.25  # of the run. Rounding alone may leave a correct schedule a few steps short.


@dataclasses.dataclass
class Known:
    """A scheduler, and its count of ticks at each step of its optimizer."""

    scheduler: Callable[[], Any]
    site: Site
    optimizer: int
    rates: Callable[[int], float] | None
    length: int | None  # the ticks that it was made for
    latest: int
    ticks: list[int] = dataclasses.field(default_factory=list)
    is_by_hand: bool = True  # the user's code steps its optimizer, and no library's loop does


def know(scheduler: Any, site: Site) -> Known:
    factor = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    length = getattr(factor, "keywords", {}).get("num_training_steps")
    optimizer = base_of(scheduler.optimizer)
    return Known(weakref.ref(scheduler), site, id(optimizer), factor, length, scheduler.last_epoch)


def base_of(optimizer: Any) -> Any:
    """Inside accelerate's and DeepSpeed's wrappers."""
    while (inner := vars(optimizer).get("optimizer")) is not None:
        optimizer = inner
    return optimizer


class Schedule(Subject):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.known: list[Known] = []
        scheduler = getattr(run.trainer, "lr_scheduler", None)
        scheduler = getattr(scheduler, "scheduler", scheduler)
        if hasattr(scheduler, "last_epoch") and hasattr(scheduler, "optimizer"):
            self.known.append(know(scheduler, Site.of_caller()))

    def after_step(self, optimizer: Optimizer) -> None:
        for known in self.known:
            if known.optimizer == id(optimizer) and (scheduler := known.scheduler()) is not None:
                known.ticks.append(scheduler.last_epoch)
                callers = (package_of(frame.f_code.co_filename) for frame in frames())
                known.is_by_hand &= next((c for c in callers if c not in PLUMBING), "") is None

    def judge(self) -> None:
        for known in self.known:
            is_alone = sum(other.optimizer == known.optimizer for other in self.known) == 1
            if is_alone and len(known.ticks) > 1:
                self._judge_the_pace(known)

    def _judge_the_pace(self, known: Known) -> None:
        paces = {
            after - before for before, after in zip(known.ticks, known.ticks[1:], strict=False)
        }
        steps, pace = self.run.setting.planned_steps(), max(paces)
        if not (steps and pace > 0 and paces <= {0, pace} and known.ticks[-1] > known.ticks[-2]):
            return
        if 0 in paces and len(set(known.ticks)) < 3:  # a scaler's skips, or a tick for each epoch
            return
        if (end := _end_of(known, steps * pace, pace)) is None or (0 in paces and pace == 1):
            return
        cause, fix = "it is made for fewer steps than the run has", "give it the run's steps"
        if pace > 1:
            cause = f"it ticks {pace} times a step, once for each rank, and is made for one tick"
            fix = (
                "multiply its steps and its warm-up by accelerator.num_processes, or pass "
                "step_scheduler_with_optimizer=False to Accelerator"
            )
        problem = f"the schedule reaches rate 0 at step {end // pace:,} of {steps:,}: {cause}"
        self.run.find(known.site, "schedule", problem, fix)

    def judge_at_the_end(self) -> None:
        """Only a job that has run to its last line shows that it never does something."""
        for known in self.known:
            others = [other for other in self.known if other.optimizer == known.optimizer]
            is_still = all(not other.latest > 0 and set(other.ticks) <= {0} for other in others)
            if len(known.ticks) > 1 and known.is_by_hand and is_still and self._should_move(known):
                self.run.find(
                    known.site,
                    "schedule",
                    "the schedule is never stepped, so the rate stays at its first value",
                    "call scheduler.step() after optimizer.step(), or after each epoch",
                )

    def _should_move(self, known: Known) -> bool:
        file, line = known.site.user or (known.site.file, known.site.line)
        self.run.files.add(file)
        names = re.findall(r"(\w+)\s*=", source_line(file, line).partition("(")[0])
        if self.run.source_has(rf"(?i)({'|'.join(['sched', *names])})[\w\[\]'\"]*\.step\("):
            return False
        rates = _rates(known, [0, 1, 10**3, 10**6])
        return known.rates is None or (rates is not None and len(set(rates)) > 1)


def _rates(known: Known, ticks: list[int]) -> list[float] | None:
    """None unless they can be asked for with no effect."""
    factor = getattr(known.rates, "func", known.rates)
    if known.rates is None or not hasattr(factor, "__code__"):
        return None
    try:
        return [known.rates(tick) for tick in ticks]
    except (LookupError, ArithmeticError, ValueError):  # it has no rate for that tick
        return None


def _end_of(known: Known, ticks: int, pace: int) -> int | None:
    """The tick at which the schedule is over, if much of the run comes after it."""
    if known.length and known.length <= ticks * (1 - _MUCH) and pace > 1:
        return known.length if _rates(known, [known.length]) == [0] else None
    points = [ticks * sample // _SAMPLES for sample in range(_SAMPLES)]
    rates = _rates(known, points) or []
    moving = max((number for number, rate in enumerate(rates) if rate), default=_SAMPLES)
    return known.length or points[moving + 1] if moving + 1 <= _SAMPLES * (1 - _MUCH) else None
