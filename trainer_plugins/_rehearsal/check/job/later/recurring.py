"""Predicts a count that rises only in a recurring branch, as one of evaluations does."""

import math
from collections.abc import Mapping
from typing import Any

from .counters import Counter
from .prediction import NEAR, Comparison, Guarded, Position, all_hold, position_after

_MAX_AHEAD = 100_000  # visits that are searched for the one at which a test turns


class RecurringCount(Guarded):
    """The line that raises a counter, with the tests that decide when that line is visited.

    Those tests tell how many visits a jump skips, and in which iteration a given visit comes.
    `lengths` is always a number of iterations of one loop, and then the lengths of those inside.
    """

    def __init__(self, name: str, counter: Counter, loops: tuple[Any, ...]) -> None:
        self.name, self.counter, self.loops = name, counter, loops
        self._visits, self.was_reset = 0, False

    def reach(self, earlier: dict[Comparison, bool]) -> None:
        super().reach(earlier)
        self._visits += 1

    @property
    def is_regular(self) -> bool:
        """Whether it has risen whenever its branch ran, which a count of patience has not."""
        return self._visits == self.chances_so_far() and not self.was_reset

    def is_awaited_by(self, comparison: Comparison) -> bool:
        """Whether the test waits for this count alone, and would not end the loop."""
        has_turned = len(comparison.answers) > 1
        return comparison.waits_for(self.name) and comparison.exit is None and not has_turned

    def visits_until_a_turn(self, comparison: Comparison) -> int | None:
        """Only a second visit shows the count's rise."""
        import numpy

        if not (rise := self.counter.rise):
            return 1
        later = self.counter.value + self.counter.owed + rise * numpy.arange(_MAX_AHEAD)
        turn = comparison.first_turn(self.name, later, comparison.answer)
        return None if turn is None else max(turn, 1)

    def iteration_of_visit(self, n: int, now: Position, lengths: Mapping[Any, float]) -> int | None:
        (outer, _), *inner = lengths.items()
        visits, per_iteration = self._visits_in(now, lengths), math.prod(x for _, x in inner)
        return now[outer] + int(visits[n - 1] // per_iteration) if n <= len(visits) else None

    def skip(self, now: Position, lengths: Mapping[Any, float]) -> None:
        """Owes the counter its visits. Of a very long span, the start stands for the rest."""
        if (scale := max(math.prod(lengths.values()) / NEAR, 1)) < math.inf:
            self.counter.owed += self.counter.rise * int(len(self._visits_in(now, lengths)) * scale)

    def _visits_in(self, now: Position, lengths: Mapping[Any, float]) -> Any:
        """How many innermost iterations come before each visit."""
        import numpy

        outer, *inner = lengths
        sizes = {site: int(min(lengths[site], NEAR)) or 1 for site in inner}
        counts = numpy.arange(int(min(lengths[outer] * math.prod(sizes.values()), NEAR)))
        at = position_after(counts, now, outer, sizes)
        return counts[all_hold(self.deciding_guards, at, counts)]
