"""Chooses the iteration to which a loop jumps next."""

import collections
import math
from collections.abc import Iterator
from typing import Any

from .comparisons import Comparisons
from .counters import Pace
from .counting import Counting
from .loop import Loop, LoopSite
from .prediction import Comparison
from .recurring import RecurringCount
from .running import RunningLoops
from .series import Series

_MAX_JUMPS = 16  # for comparisons that have not turned yet, in one outermost loop
_MAX_VISITS = 12  # in one outermost loop, to comparisons that count how often they are reached
_MAX_TRIES = 2  # for one comparison. With accumulation, the first may fall a step short.
_MAX_ROUGH_TRIES = 8
_SHORTFALL = 16  # A jump to a rough prediction stops short by this part of the way.


class Targets:
    """Serves one outermost training loop, and the loops inside it.

    It counts how often it has aimed at each comparison, so that a wrong prediction costs few steps.
    """

    def __init__(
        self, thread: RunningLoops, comparisons: Comparisons, counting: Counting, series: Series
    ) -> None:
        self._thread, self._comparisons = thread, comparisons
        self._counting, self._series = counting, series
        self.paces: dict[LoopSite, Pace] = {}
        self._tries = collections.Counter[tuple[Comparison, Loop]]()
        self._jumps = self._visits = 0

    def owe(self, loop: Loop, strides: int) -> None:
        """Gives each counter what it would have gained in so many strides of the loop."""
        assert loop.pace is not None
        recurring = {key: count for key, count, _ in self._awaited_counts()}
        for count in recurring.values():
            lengths = self._lengths(loop, strides * loop.pace.stride, count.loops)
            count.skip(self._thread.position, lengths)
        for key in loop.pace.rises.keys() - recurring.keys():
            self._counting.counters[key].owe(loop.pace.rises[key], strides)

    def next_for(self, loop: Loop) -> float:
        """The first iteration in which a comparison turns, or the last if the job counts them."""
        assert loop.pace is not None
        iterations, visits = self._turns(loop)
        is_counted = loop.pace.index.at or any(loop.pace.rises.values()) or loop.needs_its_last
        last = loop.end - 1 if is_counted and loop.iteration < loop.end else math.inf
        first = min(iterations.values(), default=last)
        if (move := self._comparisons.move_before(first, self._thread.position)) is not None:
            return move
        if not iterations:
            return last
        nearest = [each for each in iterations if iterations[each] == first]
        for comparison in nearest:
            comparison.was_aimed_at = True
        if first in visits:
            self._visits += 1
            return first
        self._tries.update((each, loop) for each in nearest)
        is_rough = any(each.is_rough for each in nearest)
        shortfall = math.ceil((first - loop.iteration) / _SHORTFALL) if is_rough else 0
        self._jumps += not shortfall and any(len(each.answers) == 1 for each in nearest)
        return first - shortfall

    def _turns(self, loop: Loop) -> tuple[dict[Comparison, int], set[int | None]]:
        """Returns the iteration to go to for each comparison, and those that are only visits."""
        now, iterations, visits = self._thread.position, dict[Comparison, int](), set[int | None]()
        visits_left = _MAX_VISITS - self._visits
        counts = {comparison: count for _, count, comparison in self._awaited_counts()}
        for comparison, inside in self._comparisons.asked_inside(now):
            lengths = self._lengths(loop, loop.end - loop.iteration, (*now, *inside))
            most = _MAX_ROUGH_TRIES if comparison.is_rough else _MAX_TRIES
            has_tries = self._tries[comparison, loop] < most
            # One that every iteration reaches is first tried by jumps, which cost less.
            may_visit = comparison.deciding_guards or not (inside or has_tries)
            iteration = None
            if len(comparison.answers) > 1:
                is_followed = comparison.has_a_schedule and self._series.is_affordable()
                times = _MAX_VISITS if is_followed else 1
                if self._tries[comparison, loop] < most + _MAX_TRIES * times:
                    iteration = self._comparisons.next_turn(comparison, now, lengths, times)
            elif count := counts.get(comparison):
                lengths = self._lengths(loop, loop.end - loop.iteration, count.loops)
                if (ahead := count.visits_until_a_turn(comparison)) and ahead <= visits_left:
                    visits.add(iteration := count.iteration_of_visit(1, now, lengths))
                elif ahead and self._tries[comparison, loop] < most + _MAX_TRIES:
                    iteration = count.iteration_of_visit(ahead, now, lengths)
            elif may_visit and visits_left and comparison.may_count_its_visits(visits_left):
                visits.add(iteration := comparison.first_iteration(None, now, lengths))
            elif has_tries and self._jumps < _MAX_JUMPS:
                iteration = comparison.first_iteration(False in comparison.answers, now, lengths)
            if iteration is not None:
                iterations[comparison] = iteration
        return iterations | self._turns_of_recurrences(loop), visits

    def _turns_of_recurrences(self, loop: Loop) -> dict[Comparison, int]:
        assert loop.pace is not None
        iterations = dict[Comparison, int]()
        for key in self._counting.recurrences.keys() & loop.pace.rises.keys():
            statement = self._counting.recurrences[key]
            pace = loop.pace.rises[key] / loop.pace.stride  # its runs in one iteration
            waiting = self._comparisons.waiting_for(statement.name) if pace else []
            tests = [x for x in waiting if len(x.answers) < 2 and self._tries[x, loop] < _MAX_TRIES]
            turns = statement.runs_until_each_turns(tests, (loop.end - loop.iteration) * pace)
            for test, runs in turns.items():
                iterations[test] = loop.iteration + max(math.ceil(runs / pace) - 1, 0)
        return iterations

    def _awaited_counts(self) -> Iterator[tuple[object, RecurringCount, Comparison]]:
        """A count that rises in each stride, as under accumulation, goes by its pace instead."""
        awaited = self._comparisons.awaited_counts(self._thread.position)
        return (x for x in awaited if not self.paces[x[1].loops[-1]].rises.get(x[0]))

    def _lengths(self, loop: Loop, iterations: float, sites: tuple[Any, ...]) -> dict[Any, float]:
        """So many iterations of the loop, and the length of each of `sites` that is inside it."""
        inside = sites[len(self._thread.position) :]
        return {loop.site: iterations} | {site: self.paces[site].length for site in inside}
