"""A trainer's step counter that notices what the user's code asks of it, such as `step % 500`."""

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ...._base.frames import STOCK, package_of

_FARTHEST = 200_000  # steps that are searched one by one
_MOST_QUESTIONS = 64
Arithmetic = Callable[[Any, Any], Any]


class Question(NamedTuple):
    """`holds` answers it for any step. `phase` is the trainer's event in which it was asked."""

    holds: Callable[[int], bool]
    phase: str
    answers: set[bool]
    number: int


class Questions:
    """With `keeps_each`, one that a line asks again is a new one."""

    def __init__(self, *, keeps_each: bool = False) -> None:
        self.phase, self._keeps_each = "", keeps_each
        self._asked: dict[object, Question] = {}

    def __bool__(self) -> bool:
        return bool(self._asked)

    def counter(self, value: int, from_step: Callable[[int], int] = int) -> int:
        return _Counter.of(value, from_step, self)

    def ask(self, holds: Callable[[int], bool], answer: bool, number: int) -> None:
        frame = sys._getframe(2)
        if package_of(frame.f_code.co_filename) not in STOCK and len(self._asked) < _MOST_QUESTIONS:
            key = (
                frame.f_code,
                frame.f_lasti,
                number,
                self.phase,
                self._keeps_each * len(self._asked),
            )
            question = self._asked.setdefault(key, Question(holds, self.phase, set(), number))
            question.answers.add(answer)

    def mention(self, number: int) -> bool:
        return any(question.number == number for question in self._asked.values())

    def steps_that_differ(self, after: int, last: int, periods: dict[str, int]) -> set[int]:
        """For each question with one answer so far, the first step that gives the other.

        `periods` has the phases that come only every so many steps.
        """
        found = set()
        for holds, phase, answers, number in self._asked.values():
            period, lag = periods.get(phase, 1), phase == "on_step_begin"  # before it is counted
            near = range((after // period + 1) * period, min(last, _FARTHEST) + 1, period)
            far = sorted(s for s in (*range(number - 1, number + 3), last) if _FARTHEST < s <= last)
            steps = (s for part in (near, far) for s in part if holds(s - lag) not in answers)
            found.add(next(steps, None) if len(answers) == 1 else None)
        return {step for step in found if step is not None}


class _Counter(int):
    """`_from_step` gives its value at any step."""

    _from_step: Callable[[int], int]
    _questions: Questions
    __hash__ = int.__hash__

    @classmethod
    def of(cls, value: int, from_step: Callable[[int], int], questions: Questions) -> "_Counter":
        counter = cls(value)
        counter._from_step, counter._questions = from_step, questions
        return counter

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[int]]:
        return self.__reduce__()

    def __iadd__(self, other: int) -> int:
        """The trainer counts a step."""
        is_counting = package_of(sys._getframe(1).f_code.co_filename) in STOCK
        return self._questions.counter(int(self) + other) if is_counting else self + other

    def __bool__(self) -> bool:
        from_step = self._from_step
        self._questions.ask(lambda step: bool(from_step(step)), int(self) != 0, 0)
        return int(self) != 0


def _computing(operation: Arithmetic) -> Arithmetic:
    def method(counter: _Counter, other: object) -> object:
        value, from_step = operation(int(counter), other), counter._from_step
        if type(other) is not int:
            return value
        return _Counter.of(value, lambda s: operation(from_step(s), other), counter._questions)

    return method


def _comparing(operation: Arithmetic) -> Arithmetic:
    def method(counter: _Counter, other: object) -> object:
        answer, from_step = operation(int(counter), other), counter._from_step
        if type(other) in (int, float) and abs(other) < sys.maxsize:  # type: ignore[arg-type]
            counter._questions.ask(lambda s: operation(from_step(s), other), answer, int(other))  # type: ignore[call-overload]
        return answer

    return method


for _name in ("add", "sub", "mod", "floordiv"):
    setattr(_Counter, f"__{_name}__", _computing(getattr(operator, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Counter, f"__{_name}__", _comparing(getattr(operator, _name)))
