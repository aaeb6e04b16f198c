"""Integers that a user's callback or trainer counts up at each step, as in `self.calls += 1`."""

from collections.abc import Iterable
from typing import NamedTuple

from ...._base.frames import is_stock_class
from .questions import Questions


class _Tally(NamedTuple):
    owner: object
    name: str
    pace: int  # its rise in a step
    due: int  # its value after the second step, if it keeps that pace
    questions: Questions


class Tallies:
    """The first step shows their pace, and the second what the user's code asks of them."""

    def __init__(self, owners: Iterable[object]) -> None:
        own = (o for o in owners if not is_stock_class(type(o)) and hasattr(o, "__dict__"))
        self._before = [(owner, _integers_of(owner)) for owner in own]
        self._tallies: list[_Tally] = []

    def listen(self, step: int) -> None:
        """After the first step, which has this number."""
        for owner, before in self._before:
            for name, value in _integers_of(owner).items():
                if (pace := value - before.get(name, 0)) > 0:
                    tally = _Tally(owner, name, pace, value + pace, Questions(keeps_each=True))
                    vars(owner)[name] = _listening(tally, value, step + 1)
                    self._tallies.append(tally)

    def settle(self) -> None:
        """After the second step. Keeps those that were asked about and have kept their pace."""
        for owner, name, *_ in self._tallies:
            if isinstance(value := vars(owner).get(name), int):
                vars(owner)[name] = int(value)
        self._tallies = [
            tally
            for tally in self._tallies
            if tally.questions and _integers_of(tally.owner).get(tally.name) == tally.due
        ]

    def steps_that_differ(self, after: int, last: int) -> set[int]:
        return set().union(*(t.questions.steps_that_differ(after, last, {}) for t in self._tallies))

    def skip(self, steps: int) -> None:
        for owner, name, pace, *_ in self._tallies:
            if name in _integers_of(owner):
                vars(owner)[name] += pace * steps


def _integers_of(owner: object) -> dict[str, int]:
    return {name: value for name, value in vars(owner).items() if type(value) is int}


def _listening(tally: _Tally, value: int, now: int) -> int:
    """`value` is what it holds as the step `now` begins."""
    return tally.questions.counter(value, lambda step: value + tally.pace * (step - now))
