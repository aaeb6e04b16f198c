"""Predicts when a comparison in the user's code, such as `step % 500 == 0`, will turn."""

import bisect
import collections
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

Position = Mapping[Any, Any]  # the iteration of each training loop by its site, outermost first
FARTHEST = 10**12  # iterations, for a loop with no known end
NEAR = 2_000_000  # iterations that are tried one by one. Beyond them, only a threshold is found.
_OF_A_THRESHOLD = ({(True, True), (False, False)}, {(True, False), (False, True)})


class Trend:
    """A variable's last value, and its rise in an iteration of each loop. An uneven rise is NaN.

    An integer may be a count, and is given more room. A count of steps waits while gradients
    accumulate, so it is measured from one rise to the next. A count of tokens rises by varying
    amounts, so its pace is their mean, and `is_rough`.
    """

    def __init__(self, paces: MutableMapping[Any, float]) -> None:
        self.paces, self.is_rough = paces, False
        self.value: Any = math.nan
        self.at: Position = {}
        self._has_waited, self._rises = False, 0
        self._unit = 1.0  # by which a count rises after it has waited
        self._measured = collections.Counter[Any]()  # the iterations behind each loop's pace

    def add(self, value: Any, at: Position, *, may_refute: bool) -> None:
        """An integer refutes a pace only until the first jump, after which a counter may lag."""
        is_a_number = isinstance(value, int | float) and isinstance(self.value, int | float)
        site, *inner = [each for each in at if at[each] != self.at.get(each, at[each])] or [None]
        iterations = at[site] - self.at[site] if site else 0
        if is_a_number and iterations > 0 and all(each in self.paces for each in inner):
            rise = 0 if value == self.value else value - self.value
            rise -= sum(self.paces[each] * (at[each] - self.at[each]) for each in inner)
            if type(value) is not int:
                pace = rise / iterations
                if not math.isclose(self.paces.setdefault(site, pace), pace):
                    self.paces[site] = math.nan
            elif value != self.value:
                self._count(site, rise, iterations, site == [*at][-1], may_refute)
            else:
                self._wait(site, rise, iterations, may_refute)
                return  # The next rise is measured from the last.
        self.value, self.at = value, at

    def _wait(self, site: object, rise: float, iterations: int, may_refute: bool) -> None:
        is_first, self._has_waited = not self._has_waited, True
        if rise:  # The inner loops' paces expect a change, so this tells nothing of the outer one.
            return
        if is_first and self._rises == 1:  # That rise ended a wait which we did not see begin.
            self.paces[site], self._measured[site] = math.nan, 0
        pace = self.paces.setdefault(site, 0)
        if may_refute and abs(pace * iterations) >= self._unit:
            self.paces[site] = math.nan

    def _count(
        self, site: object, rise: float, iterations: int, is_innermost: bool, may_refute: bool
    ) -> None:
        self._rises += 1
        if not is_innermost and round(rise, 3) % 1 > 0:
            # An epoch may end with a step on fewer batches. To err high only makes us come early.
            rise, self.is_rough = math.ceil(rise / iterations) * iterations, True
        if self._has_waited and is_innermost and self._rises == 1:
            self.paces[site] = math.nan  # We have not seen this wait begin.
            return
        if self._has_waited and is_innermost and not self._measured[site]:
            self._unit = abs(rise)
        if not self._measured[site] and not abs(self.paces.get(site, 0)) > 0:
            self.paces[site] = rise / iterations
        pace = self.paces[site]
        self._measured[site] += iterations
        if may_refute and not math.isclose(pace * iterations, rise):
            miss, self.is_rough = rise - pace * iterations, True
            is_steady = abs(miss) < self._unit if self._has_waited else rise * pace > 0
            self.paces[site] += miss / self._measured[site] if is_steady else math.nan

    def stand_still(self, at: Position) -> None:
        self.paces.update(dict.fromkeys(at, 0))
        self.is_rough = False

    def value_at(self, at: Position) -> Any:
        moved = (site for site in self.at if site in at and self.paces.get(site))
        rises = [self.paces[site] * (at[site] - self.at[site]) for site in moved]
        if not rises:
            return self.value
        rise: Any = sum(rises)  # A pace such as 1/3 is not exact.
        if type(self.value) is int:
            return self.value + rise.round(3) // self._unit * self._unit
        return (self.value + rise).round(12)


class Guarded:
    """A place in a training loop, with the comparisons that decide whether it is reached.

    `guards` holds the earlier comparisons that always had the same answer when the place was
    reached. A guard whose answer was its rarer one is taken to decide.
    """

    guards: dict["Comparison", bool] | None = None

    def reach(self, earlier: dict["Comparison", bool]) -> None:
        guards = earlier if self.guards is None else self.guards
        self.guards = {other: was for other, was in guards.items() if earlier.get(other) == was}

    @property
    def deciding_guards(self) -> dict["Comparison", bool]:
        return {
            other: was
            for other, was in (self.guards or {}).items()
            if other.answers[was] <= other.answers[not was] and not other.depends_on_data
        }

    def chances_so_far(self) -> int:
        return min((each.answers[was] for each, was in self.deciding_guards.items()), default=0)

    def iterations_before(self, end: int, now: Position) -> list[int]:
        """Those of the innermost loop in which the place is reached, from now until `end`.

        Of a very long span, only the start and the end are searched.
        """
        import numpy

        *_, site = now
        span = range(now[site], end)
        iterations = numpy.array([*span[:NEAR], *span[NEAR:][-NEAR:]], int)
        is_reached = all_hold(self.deciding_guards, {**now, site: iterations}, iterations)
        return list(iterations[is_reached].tolist())


class Comparison(Guarded):
    """One comparison of the user's, with the trend of each of its variables.

    `exit` is the answer at which it ends its loop, if any does. It `has_a_schedule` if it looks a
    count up in a list, or if its branch sets the next threshold, as in `due = step + 500`.
    """

    answer: bool | None = None  # the latest
    is_rechecked = False  # by the iteration after that answer, which may have moved a threshold

    def __init__(
        self,
        formula: str,
        names: Sequence[str],
        trends: list[Trend],
        exit: bool | None,
        *,
        repeats: bool,
    ) -> None:
        self._formula, self.trends, self.exit = compile(formula, __file__, "eval"), trends, exit
        self.names, self.has_a_schedule = names, formula.startswith("isin")
        # For each variable: the answers after which it has changed, and has not.
        self._reactions: list[set[tuple[bool, bool]]] = [set() for _ in names]
        self.answers = collections.Counter[bool]()
        self.was_aimed_at = False  # by a jump
        self.repeats = repeats  # whether its branch is to run a second time
        self._visits = collections.deque[list[Any]](maxlen=2)  # its variables' last values
        self._chances = 0  # to be reached that its guards had given it, when it last was

    def answer_at(self, at: Position) -> Any:
        """Computes the comparison at those iterations, which may be arrays."""
        import numpy

        iterations = {site: numpy.asarray(iteration, float) for site, iteration in at.items()}
        return self.computed(trend.value_at(iterations) for trend in self.trends)

    def computed(self, values: Iterable[Any]) -> Any:
        import numpy

        with numpy.errstate(all="ignore"):
            arrays = [numpy.asarray(value, float) for value in values]
            return eval(self._formula, {"v": arrays, "isin": numpy.isin})

    def computed_with(self, name: str, values: Any) -> Any:
        pairs = zip(self.names, self.trends, strict=True)
        return self.computed(values if each == name else trend.value for each, trend in pairs)

    def first_turn(self, name: str, values: Any, answer: object) -> int | None:
        """The index of the first of that variable's values which gives another answer."""
        turns = (self.computed_with(name, values) != answer).nonzero()[0]
        return int(turns[0]) if turns.size else None

    def waits_for(self, name: str) -> bool:
        """Whether it reads that variable, and no other one that moves."""
        pairs = zip(self.names, self.trends, strict=True)
        others = (trend for each, trend in pairs if each != name)
        return name in self.names and not any(any(trend.paces.values()) for trend in others)

    def add(self, values: Sequence[object], at: Position, *, may_refute: bool) -> None:
        """A variable that changes after one answer, and never after the other, is a threshold.

        That takes another variable which moves, or a count that rests could be taken for one.
        """
        for trend, reactions, value in zip(self.trends, self._reactions, values, strict=True):
            if self.answer is not None:
                reactions.add((self.answer, value != trend.value))
            trend.add(value, at, may_refute=may_refute)
        for name, trend, reactions in zip(self.names, self.trends, self._reactions, strict=True):
            if reactions in _OF_A_THRESHOLD and not self.waits_for(name):
                trend.stand_still(at)
                self.has_a_schedule = True

    def ask(self, earlier: dict["Comparison", bool]) -> bool:
        """Computes the comparison on its variables' latest values, and counts the answer."""
        self.reach(earlier)
        self.answer = answer = bool(self.answer_at({}).all())
        self.answers[answer] += 1
        self.is_rechecked = len(self.names) == 1
        self._visits.append([trend.value for trend in self.trends])
        self._chances = self.chances_so_far()
        return answer

    def may_count_its_visits(self, most: int) -> bool:
        """Whether it may turn after at most so many more visits, as `len(saved) > 3` does.

        No jump raises such a count. A second visit shows whether there is one, and how it rises.
        A count that ends the loop is left alone: patience would hide all later steps.
        """
        first, last = self._visits[0], self._visits[-1]
        is_passed_by = self.chances_so_far() > self._chances
        if self.exit is not None or float in map(type, last) or is_passed_by:
            return False
        if first is last:
            is_predicted = any(any(trend.paces.values()) for trend in self.trends)
            return bool(self.deciding_guards) and not is_predicted

        def answer_after(visits: int) -> bool:
            pairs = zip(first, last, strict=True)
            later = (b + (b - a) * visits if type(a) is type(b) is int else b for a, b in pairs)
            return bool(self.computed(later).all())

        return self.was_aimed_at and any(
            answer_after(n + 1) not in self.answers for n in range(most)
        )

    @property
    def depends_on_data(self) -> bool:
        return any(math.isnan(pace) for trend in self.trends for pace in trend.paces.values())

    @property
    def is_rough(self) -> bool:
        return any(trend.is_rough for trend in self.trends)

    def moves_with(self, site: object) -> bool:
        return not self.depends_on_data and any(trend.paces.get(site) for trend in self.trends)

    def first_iteration(
        self, answer: bool | None, now: Position, lengths: Mapping[Any, float]
    ) -> int | None:
        """The first iteration in which this comparison is reached and gives `answer`, if not None.

        `lengths` starts with the loop to search and the iterations that it has left. The lengths of
        the loops inside it follow.
        """
        wanted = self.deciding_guards | ({} if answer is None else {self: answer})
        moving = {site for site in lengths if any(q.moves_with(site) for q in wanted)}
        outer, *inner = lengths
        if not wanted:
            return now[outer] if lengths[outer] > 0 else None
        # With rough paces, a value could fall between one epoch's end and the next one's start.
        overlap = 1.5 if self.is_rough else 1
        sizes = {s: int(min(lengths[s] * overlap, NEAR)) or 1 for s in inner if s in moving}

        def holds(count: Any) -> Any:
            return all_hold(wanted, position_after(count, now, outer, sizes), count)

        iterations = min(lengths[outer], FARTHEST if outer in moving else 1)
        per_iteration = math.prod(sizes.values())
        count = _first(holds, min(int(iterations) * per_iteration, FARTHEST)) if moving else None
        return None if count is None else now[outer] + count // per_iteration


def position_after(count: Any, now: Position, outer: object, sizes: dict[Any, int]) -> Position:
    """The position after so many innermost iterations. `sizes` has the loops inside `outer`."""
    at = dict(now)
    for site, size in reversed(sizes.items()):
        count, at[site] = divmod(count, size)
    at[outer] = now[outer] + count
    return at


def all_hold(wanted: Mapping[Comparison, bool], at: Position, counts: Any) -> Any:
    """Whether each comparison gives its wanted answer, in an array of the shape of `counts`."""
    matches = (each.answer_at(at) == was for each, was in wanted.items())
    return functools.reduce(operator.and_, matches, counts >= 0)


def _first(holds: Callable[[Any], Any], end: int) -> int | None:
    """Returns the first count below `end` for which `holds` is true, trying many at once."""
    import numpy

    far = numpy.geomspace(NEAR, end - 1, 64).astype(int) if end > NEAR else numpy.arange(0)
    counts = numpy.concatenate([numpy.arange(min(end, NEAR)), far])
    if not (hits := numpy.flatnonzero(holds(counts))).size:
        return None
    between = range(counts[hits[0] - 1] + 1 if hits[0] else 0, counts[hits[0]])
    return between.start + bisect.bisect_left(between, True, key=lambda n: bool(holds(n)))
