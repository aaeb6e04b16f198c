"""Hears the statements that count, and makes up there for the iterations that a jump skips."""

import collections
import itertools
import numbers
from collections.abc import Iterator
from typing import Any

from .comparisons import Comparisons
from .counters import Counter, Counts, count_in, number_in
from .recurrences import Recurrence
from .running import RunningLoops

_MAX_FILLED = 10**6  # items that we add to a list
_MAX_FILLED_TENSORS = 20_000  # The job may call a simulated kernel on each.
_MAX_HISTORIES = 200  # in one table. One with more is by row, and would slow each step.


class Counting:
    """Keeps the counters of one outermost training loop, each under a key for its variable.

    `rewriting.py` follows each statement that counts with a call of one of these methods.
    """

    def __init__(self, thread: RunningLoops, comparisons: Comparisons) -> None:
        self._thread, self._comparisons = thread, comparisons
        self.counters: dict[object, Counter] = {}
        self.recurrences: dict[object, Recurrence] = {}

    def real_values(self) -> Counts:
        return {key: each.value + each.owed for key, each in self.counters.items()}

    def is_behind(self, key: object, value: object, name: str = "") -> bool:
        if self._thread.counted_by_the_items is not None:
            self._thread.counted_by_the_items.add(key)
        if not (self._thread.listens and self._thread.nest) or (number := count_in(value)) is None:
            return False
        if key in self.counters and self.counters[key].value == number:
            return False  # Adding 0, as `steps += is_due` does, is like not coming to that line.
        is_reset = key in self.counters and self.counters[key].count(number)
        counter = self.counters.setdefault(key, Counter(number))
        for loop in self._thread.nest if is_reset else ():
            if loop.pace and loop.counts:  # It was not reset just before this loop began.
                loop.pace.rises[key] = 0
        if type(number) is int and (pace := self._thread.nest[-1].pace):
            pace.rounds.risen.add(key)
            if name:  # No test reads a list's length or a library's count by its name.
                count = self._comparisons.note_a_count(key, name, counter, self._thread.position)
                count.was_reset |= is_reset
        return counter.owed != 0

    def catch_up(self, key: object) -> Any:
        return self.counters[key].catch_up()

    def skip(self, key: object, value: int, counter: Iterator[int]) -> int:
        """Takes from an `itertools.count` what the skipped iterations would have taken."""
        if type(counter) is not itertools.count or (owed := self.catch_up(key)) > _MAX_FILLED:
            return value
        return next(number for number in counter if abs(number - value) >= abs(owed))

    def is_a_number(self, value: object) -> bool:
        return self._thread.listens and bool(self._thread.nest) and isinstance(value, int | float)

    def repeat(self, key: object, name: str, formula: str, value: float, *operands: object) -> Any:
        """Returns the value after the skipped runs of its statement. A counter counts those."""
        if (statement := self.recurrences.get(key)) is None:
            statement = self.recurrences[key] = Recurrence(name, formula, value, operands)
        else:
            statement.note_a_run(value, operands)
        if not statement.is_regular:
            return value
        if self.is_behind(key, statement.runs):
            skipped = self.catch_up(key)
            statement.runs, statement.owed = statement.runs + skipped, statement.owed + skipped
        if statement.owed:
            statement.catch_up(self._comparisons.waiting_for(name))
        return statement.value

    def fill(self, key: object, values: Any) -> None:
        """A history of losses gets an entry for each skipped step, since the job may index it.

        The new entries repeat earlier ones, and go before the latest. So the first of equal
        entries, which `argmin` gives, is always of a step that ran.
        """
        is_a_history = self._thread.listens and type(values) in (list, collections.deque) and values
        if is_a_history and number_in(values[-1]) is not None and self.is_behind(key, len(values)):
            most = _MAX_FILLED if isinstance(values[-1], numbers.Real) else _MAX_FILLED_TENSORS
            latest, count = values.pop(), max(min(self.catch_up(key), most), 0)
            values += [*itertools.islice(itertools.cycle(values or [latest]), count), latest]

    def fill_in(self, key: object, table: Any, name: object) -> None:
        """Fills one of several histories, as after `history[name].append(loss)`."""
        is_small = isinstance(table, dict | list) and len(table) <= _MAX_HISTORIES
        if is_small and isinstance(name, str | int):
            self.fill((key, name), table[name])

    def raise_attribute(self, owner: object, name: str) -> None:
        """Makes up for skipped iterations in a library's count, which not every call raises."""
        key, value = (id(owner), name), vars(owner).get(name)
        if self.is_behind(key, value):
            setattr(owner, name, value + self.catch_up(key))
