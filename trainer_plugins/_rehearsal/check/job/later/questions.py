"""The comparisons that the user's code makes while it trains, and how they are answered."""

import collections
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from .prediction import Position, Question, Trend

Site = tuple[Any, ...]  # where it is, and then its formula, its variables' names and its exit
_MOST_ASKED = 16  # times in an iteration for which a comparison is followed
_MOST_LISTED = 1000  # items of a list after `in`


class Questions:
    """Keeps a `Question` for each comparison that the training loops make.

    A comparison that runs several times in one iteration, as in a helper, counts as several.
    """

    def __init__(self) -> None:
        self._questions: dict[tuple[tuple[Any, ...], Site, int], Question] = {}
        self._trends: dict[str, Trend] = {}  # the latest of each variable, by its name
        self._values: dict[Site, list[object]] = {}  # of each comparison that is being computed
        self.begin_iteration()

    def __bool__(self) -> bool:
        return bool(self._questions)

    def begin_iteration(self) -> None:
        self._asked, self._answers = collections.Counter[Site](), dict[Question, bool]()
        self.has_turned = (
            False  # The loops' counts have given a question a new answer in this iteration.
        )

    def collect(self, site: Site, number: int, value: object) -> list[object] | None:
        """Takes one variable of a comparison. With the last, it returns them all."""
        if self._asked[site] >= _MOST_ASKED:
            return None
        values = self._values.setdefault(site, [])
        values[number:] = [_as_a_number(value)]
        return values if len(values) == len(site[-2]) else None

    def ask(
        self,
        site: Site,
        values: list[object],
        at: Position,
        indices: Mapping[str, Trend],
        *,
        may_refute: bool,
    ) -> None:
        """`indices` has the trend of each running loop's own variable, by its name."""
        *_, formula, names, exit = site
        self._asked[site] += 1
        lists = sum(type(value) is list for value in values)
        if None in values or lists != formula.startswith("isin"):
            return
        if (key := (tuple(at), site, self._asked[site])) not in self._questions:
            known = (
                indices.get(name) or self._trend_like(name, values[number], is_first=number == 0)
                for number, name in enumerate(names)
            )
            trends = [Trend(collections.ChainMap({}, each.paces) if each else {}) for each in known]
            self._questions[key] = Question(formula, trends, exit)
        question = self._questions[key]
        for name, trend, value in zip(names, question.trends, values, strict=True):
            trend.add(value, at, may_refute=may_refute)
            self._trends[name] = trend
        self._answers[question] = answer = question.ask(self._answers)
        is_new = question.answers[answer] == 1 and question.answers[not answer] > 0
        self.has_turned |= is_new and any(map(question.moves_with, at))

    def _trend_like(self, name: str, value: object, *, is_first: bool) -> Trend | None:
        """A comparison that is seldom reached learns its variable's pace from another's.

        A counter may have another name there, and then is most often the first variable.
        """
        equal = {other: trend for other, trend in self._trends.items() if trend.value == value}
        moving = (trend for trend in equal.values() if is_first and any(trend.paces.values()))
        return equal.get(name) or next(moving, None)

    def asked_inside(self, now: Position) -> Iterator[tuple[Question, tuple[Any, ...]]]:
        """Each question of those loops, with the further loops inside which it is asked."""
        for (sites, *_), question in self._questions.items():
            if sites[: len(now)] == tuple(now):
                yield question, sites[len(now) :]

    @property
    def depend_on_data(self) -> bool:
        return any(question.depends_on_data for question in self._questions.values())


def _as_a_number(value: Any) -> object:
    """A number or a list of them. A tensor's is NaN, since to read it could change the job."""
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) < 2**63 else None
    if isinstance(value, numbers.Real):
        return float(value)
    if type(value) in (list, tuple, set, frozenset, range) and len(value) <= _MOST_LISTED:
        return list(value) if all(type(item) is int for item in value) else None
    return math.nan if hasattr(type(value), "shape") else None
