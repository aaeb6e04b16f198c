"""Predicts when a comparison in the user's code, such as `step % 500 == 0`, will turn."""

import bisect
import collections
import functools
import math
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

Position = Mapping[Any, Any]  # the iteration of each training loop by its site, outermost first
FARTHEST = 10**12  # iterations, for a loop with no known end
_NEAR = 2_000_000  # iterations that are tried one by one. Beyond them, only a threshold is found.


class Trend:
    """A variable's last value, and its rise in an iteration of each loop. An uneven rise is NaN."""

    def __init__(self, paces: MutableMapping[Any, float]) -> None:
        self.paces = paces
        self.value: Any = math.nan
        self.at: Position = {}

    def add(self, value: Any, at: Position, *, may_refute: bool) -> None:
        """An integer refutes a pace only until the first jump, after which a counter may lag."""
        may_refute |= type(value) is float
        is_a_number = isinstance(value, int | float) and isinstance(self.value, int | float)
        moved = [site for site in at if at[site] != self.at.get(site, at[site])]
        if is_a_number and moved and all(site in self.paces for site in moved[1:]):
            rise = 0 if value == self.value else value - self.value
            rise -= sum(self.paces[site] * (at[site] - self.at[site]) for site in moved[1:])
            iterations = at[moved[0]] - self.at[moved[0]]
            if iterations > 0:
                pace = self.paces.setdefault(moved[0], rise / iterations)
                miss = rise - pace * iterations
                if type(value) is int and len(moved) == 1 and 0 < miss < 1 and pace:
                    # An epoch's last step may accumulate fewer batches, and so come early.
                    at = {**at, moved[0]: at[moved[0]] + miss / pace}
                elif may_refute and not math.isclose(pace * iterations, rise):
                    self.paces[moved[0]] = math.nan
        self.value, self.at = value, at

    def value_at(self, at: Position) -> Any:
        moved = (site for site in self.at if site in at and self.paces.get(site))
        rises = [self.paces[site] * (at[site] - self.at[site]) for site in moved]
        digits = 3 if type(self.value) is int else 12  # A pace such as 1/3 is not exact.
        return (self.value + sum(rises)).round(digits) if rises else self.value


class Comparison:
    """One comparison of the user's, with the trend of each of its variables.

    `exit` is the answer at which it ends its loop, if any does. `guards` holds the earlier
    comparisons that always had the same answer when this one was reached. A guard whose answer was
    its rarer one is taken to decide whether this one is reached.
    """

    def __init__(self, formula: str, trends: list[Trend], exit: bool | None) -> None:
        self._formula, self.trends, self.exit = compile(formula, __file__, "eval"), trends, exit
        self.answers = collections.Counter[bool]()
        self.guards: dict[Comparison, bool] | None = None

    def answer_at(self, at: Position) -> Any:
        """Computes the comparison at those iterations, which may be arrays."""
        import numpy

        iterations = {site: numpy.asarray(iteration, float) for site, iteration in at.items()}
        values = [numpy.asarray(trend.value_at(iterations), float) for trend in self.trends]
        with numpy.errstate(all="ignore"):
            return eval(self._formula, {"v": values, "isin": numpy.isin})

    def ask(self, earlier: dict["Comparison", bool]) -> bool:
        """Computes the comparison on its variables' latest values, and counts the answer."""
        guards = earlier if self.guards is None else self.guards
        self.guards = {other: was for other, was in guards.items() if earlier.get(other) == was}
        self.answers[answer := bool(self.answer_at({}).all())] += 1
        return answer

    @property
    def depends_on_data(self) -> bool:
        return any(math.isnan(pace) for trend in self.trends for pace in trend.paces.values())

    def moves_with(self, site: object) -> bool:
        return not self.depends_on_data and any(trend.paces.get(site) for trend in self.trends)

    def first_iteration(
        self, answer: bool, now: Position, lengths: Mapping[Any, float]
    ) -> int | None:
        """The first iteration in which this comparison is reached and gives `answer`.

        `lengths` starts with the loop to search and the iterations that it has left. The lengths of
        the loops inside it follow.
        """
        wanted = {self: answer} | {
            other: was
            for other, was in (self.guards or {}).items()
            if other.answers[was] <= other.answers[not was] and not other.depends_on_data
        }
        moving = {site for site in lengths if any(q.moves_with(site) for q in wanted)}
        outer, *inner = lengths
        sizes = {site: int(min(lengths[site], _NEAR)) or 1 for site in inner if site in moving}

        def holds(count: Any) -> Any:
            at = dict(now)
            for site, size in reversed(sizes.items()):
                count, at[site] = divmod(count, size)
            at[outer] = now[outer] + count
            matches = (each.answer_at(at) == was for each, was in wanted.items())
            return functools.reduce(operator.and_, matches, count >= 0)

        iterations = min(lengths[outer], FARTHEST if outer in moving else 1)
        per_iteration = math.prod(sizes.values())
        count = _first(holds, min(int(iterations) * per_iteration, FARTHEST)) if moving else None
        return None if count is None else now[outer] + count // per_iteration


def _first(holds: Callable[[Any], Any], end: int) -> int | None:
    """Returns the first count below `end` for which `holds` is true, trying many at once."""
    import numpy

    far = numpy.geomspace(_NEAR, end - 1, 64).astype(int) if end > _NEAR else numpy.arange(0)
    counts = numpy.concatenate([numpy.arange(min(end, _NEAR)), far])
    if not (hits := numpy.flatnonzero(holds(counts))).size:
        return None
    between = range(counts[hits[0] - 1] + 1 if hits[0] else 0, counts[hits[0]])
    return between.start + bisect.bisect_left(between, True, key=lambda n: bool(holds(n)))
