"""Follows the comparisons that the user's code makes while it trains."""

import collections
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .counters import Counter, number_in
from .prediction import FARTHEST, Comparison, Guarded, Position, Trend
from .recurring import RecurringCount

TRAINER = "trainer"  # the place of a trainer's tests for its events, which its last step repeats
_MAX_ASKED = 16  # times in an iteration for which a comparison is followed
_MAX_LISTED = 1000  # items of a list after `in`
_COLLECTIONS = (list, tuple, set, frozenset, range, dict)


class Site(NamedTuple):
    """A comparison in the source. Its `formula` calls the variables with these `names` v[n]."""

    file: str
    span: tuple[int, ...] | None  # its first line and column, and its last
    formula: str
    names: tuple[str, ...]


class Comparisons:
    """Keeps a `Comparison` for each comparison that the training loops make.

    A comparison that runs several times in one iteration, as in a helper, counts as several.
    """

    def __init__(self) -> None:
        self._comparisons: dict[tuple[tuple[Any, ...], Site, int], Comparison] = {}
        self._trends: dict[str, Trend] = {}  # the latest of each variable, by its name
        self._values: dict[Site, list[object]] = {}  # of each comparison that is being computed
        self._moves: dict[tuple[tuple[Any, ...], bool], Guarded] = {}  # by loops and direction
        self._counts: dict[object, RecurringCount] = {}  # by their counters' keys
        self.begin_iteration()

    def __bool__(self) -> bool:
        return bool(self._comparisons)

    def begin_iteration(self) -> None:
        self._asked, self._answers = collections.Counter[Site](), dict[Comparison, bool]()

    def forget_false_exits(self) -> None:
        """The training loop goes on, so a test that has just ended something did not end that."""
        for comparison, answer in self._answers.items():
            if comparison.exit == answer:
                comparison.exit = None

    def collect(self, site: Site, number: int, value: object) -> list[object] | None:
        """Takes one variable of a comparison. With the last, it returns them all."""
        if self._asked[site] >= _MAX_ASKED:
            return None
        values = self._values.setdefault(site, [])
        values[number:] = [_as_a_number(value)]
        return values if len(values) == len(site.names) else None

    def ask(
        self,
        site: Site,
        values: list[object],
        at: Position,
        indices: Mapping[str, Trend],
        find_the_exit: Callable[[], bool | None],
        *,
        may_refute: bool,
    ) -> bool:
        """Returns whether the loops' counts have just changed the answer for the first time.

        `indices` has the trend of each running loop's own variable, by its name.
        """
        file, _, formula, names = site
        self._asked[site] += 1
        lists = sum(type(value) is list for value in values)
        if None in values or lists != (1 if formula.startswith("isin") else 0):
            return False
        if (key := (tuple(at), site, self._asked[site])) not in self._comparisons:
            known = (
                indices.get(name) or self._trend_like(name, values[number], is_first=number == 0)
                for number, name in enumerate(names)
            )
            trends = [Trend(collections.ChainMap({}, each.paces) if each else {}) for each in known]
            self._comparisons[key] = Comparison(
                formula, names, trends, find_the_exit(), repeats=file != TRAINER
            )
        comparison = self._comparisons[key]
        comparison.add(values, at, may_refute=may_refute)
        self._trends.update(zip(names, comparison.trends, strict=True))
        self._answers[comparison] = answer = comparison.ask(self._answers)
        is_new = comparison.answers[answer] == 1 and comparison.answers[not answer] > 0
        return is_new and any(map(comparison.moves_with, at))

    def _trend_like(self, name: str, value: object, *, is_first: bool) -> Trend | None:
        """A comparison that is seldom reached learns its variable's pace from another's.

        A counter may have another name there, and then is most often the first variable.
        """
        equal = {other: trend for other, trend in self._trends.items() if trend.value == value}
        moving = (trend for trend in equal.values() if is_first and any(trend.paces.values()))
        return equal.get(name) or next(moving, None)

    def asked_inside(self, now: Position) -> Iterator[tuple[Comparison, tuple[Any, ...]]]:
        """Each comparison of those loops, with the further loops inside which it is asked."""
        for (sites, *_), comparison in self._comparisons.items():
            if sites[: len(now)] == tuple(now):
                yield comparison, sites[len(now) :]

    def next_turn(
        self, comparison: Comparison, now: Position, lengths: Mapping[Any, float], most: int
    ) -> int | None:
        """When a branch that has run at `most` so often runs again.

        One that a jump has led to runs twice, since a second `os.mkdir` may fail. A branch that may
        end the loop is left alone, for patience would hide all later steps.
        """
        answer, times = comparison.answers.most_common()[-1]
        is_on_a_count = comparison.repeats and any(map(comparison.moves_with, lengths))
        is_wanted = comparison.was_aimed_at or most > 1
        if not (is_on_a_count and is_wanted and times <= most):
            return None
        exits = (each for each in self._comparisons.values() if each.exit is not None)
        if any(comparison in each.deciding_guards for each in exits):
            return None
        turn = comparison.first_iteration(answer, now, lengths)
        if turn is None and comparison.answer == answer and not comparison.is_rechecked:
            comparison.is_rechecked = True
            return [*now.values()][-1]
        return turn

    def waiting_for(self, name: str) -> list[Comparison]:
        return [each for each in self._comparisons.values() if each.waits_for(name)]

    def note_a_count(
        self, key: object, name: str, counter: Counter, at: Position
    ) -> RecurringCount:
        count = self._counts.setdefault(key, RecurringCount(name, counter, tuple(at)))
        count.reach(self._answers)
        return count

    def awaited_counts(self, now: Position) -> Iterator[tuple[object, RecurringCount, Comparison]]:
        """Each count in a recurring branch of those loops, with a test that still waits for it.

        Other such counts are not raised, since they may number the files that the branch wrote.
        """
        inside = (x for x in self._counts.items() if x[1].loops[: len(now)] == tuple(now))
        for key, count in inside:
            for comparison in self._comparisons.values() if count.is_regular else ():
                if count.is_awaited_by(comparison):
                    yield key, count, comparison

    def note_a_move(self, at: Position, *, to_the_host: bool) -> None:
        self._moves.setdefault((tuple(at), to_the_host), Guarded()).reach(self._answers)

    def move_before(self, target: float, now: Position) -> int | None:
        """An iteration that must run before `target`, so that each module is where it would be.

        If one branch fetches a module from the host and another sends it back, a jump may skip
        only whole rounds of the two. So it goes to the last run of the branch that is due next.
        """
        moves = [self._moves.get((tuple(now), to_the_host)) for to_the_host in (False, True)]
        runs = [
            move.iterations_before(int(target), now)
            for move in moves
            if move and move.deciding_guards and target < FARTHEST
        ]
        if len(runs) < 2 or runs[0] == runs[1]:
            return None
        return min(filter(None, runs))[-1]

    def move_with(self, site: object) -> bool:
        return any(comparison.moves_with(site) for comparison in self._comparisons.values())

    @property
    def depend_on_data(self) -> bool:
        return any(comparison.depends_on_data for comparison in self._comparisons.values())


def _as_a_number(value: Any) -> object:
    """Returns a number or a list of them. NaN stands for an array, whose values are data."""
    if (number := number_in(value)) is not None:
        return number
    if type(value) in _COLLECTIONS and len(value) <= _MAX_LISTED:
        return list(value) if all(isinstance(item, numbers.Integral) for item in value) else None
    return math.nan if hasattr(type(value), "shape") else None
