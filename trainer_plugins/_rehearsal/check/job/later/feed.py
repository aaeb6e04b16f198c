"""Ties a loop of the user's to the pass over a loader that it reads, directly or not."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..rows.passes import Pass
    from .loop import Loop

_APART = 2  # batches. Either pass may be read first, and accelerate reads one ahead.
_MAX_UNUSED = 512  # batches that lead to no step, as when a filter drops our ordinary one


class Feed:
    """Converts between the iterations of a loop and the batches of a pass.

    A generator may stand between the two, and split, join or drop batches. The loop may also go on
    to another loader afterwards. So the pass covers only some iterations, from `first` to `end`.

    Once the pass is cut, it holds its final batch back and gives ordinary ones. While it `lingers`
    so, the loop jumps through the iterations that the rest of the pass stands for.
    """

    lingers = is_spent = False
    _final = math.inf  # the number of the final batch, once that is settled
    _unused = 0

    def __init__(self, loop: "Loop", source: "Pass") -> None:
        self.loop, self.source = loop, source
        self.zipped: set[Pass] = set()  # other passes from which a `for` takes its items
        self.first, self._ahead = max(loop.iteration, 0), loop.ahead
        # The first iteration may read ahead, so these are of a second and of the latest that read.
        self._reads: list[tuple[int, int]] = []  # each iteration, and the count of batches before

    @property
    def _skipped(self) -> int:
        return self.loop.ahead - self._ahead

    @property
    def _iterations_run(self) -> int:
        return self.loop.iteration - self.first - self._skipped

    def note_a_read(self) -> None:
        latest = self._reads[-1][0] if self._reads else 0
        if self._iterations_run > latest and not self._skipped:
            self._reads[1:] = [(self._iterations_run, self.source.count)]

    def note_a_step(self) -> None:
        self._unused = 0

    @property
    def has_iterated(self) -> bool:
        """Whether several iterations have read the pass. A loop over epochs reads it in one."""
        return bool(self._reads)

    @property
    def is_measured(self) -> bool:
        return len(self._reads) == 2

    def keeps_step_with(self, other: "Feed") -> bool:
        """Whether the loop reads the two passes side by side, as in a `zip()`."""
        is_near = abs(self.source.count - other.source.count) <= _APART
        return self.first == other.first and is_near and not self.source.has_ended

    @property
    def _per_iteration(self) -> float:
        if not self.is_measured:
            return 1
        (earlier, before), (later, after) = self._reads
        return (after - before) / (later - earlier)

    @property
    def _batches(self) -> float:
        """A `zip()` ends with its shortest loader. The loop's own length also knows of a cycle."""
        passes = [self.source, *(each for each in self.zipped if not each.has_ended)]
        is_uneven = any(each.agreed.lengths for each in passes)
        choose = min if self.loop.length == math.inf or is_uneven else max
        return choose(each.likely_length for each in passes)

    @property
    def end(self) -> float:
        """The iteration after its last."""
        iterations = self._batches / self._per_iteration
        return self.first + math.ceil(round(iterations, 6)) if iterations < math.inf else math.inf

    @property
    def is_running(self) -> bool:
        """Whether the loop is at one of the pass's batches, or about to learn of its end."""
        source = self.source
        if source.tail is None or not self.has_iterated:
            return not source.has_ended
        given = source.head + len(source.tail)
        return self.lingers or self._iterations_run * self._per_iteration <= given

    def _batches_left(self, count: int) -> float:
        """The batches of the real run that are neither given nor skipped, but for the final one."""
        iterations = min(self.loop.end, self.loop.likely_end()) - self.first
        batches = min(self._batches, iterations * self._per_iteration)
        given = max(count, self.source.last_common) + self._skipped * self._per_iteration
        return round(batches - given - 1, 6)

    @property
    def longest_jump(self) -> float:
        return self._batches_left(self.source.count) / self._per_iteration

    def holds_back(self, number: int) -> bool:
        """Whether the batch with that number is an ordinary one in place of the final one.

        Passes that are read side by side ask the same feed, so their final batches stay paired.
        """
        if self._final == math.inf:
            self._unused += 1
            is_wanted = self.has_iterated and not self.is_spent and self._unused < _MAX_UNUSED
            self.lingers = is_wanted and self._batches_left(number) >= 1
            self._final = math.inf if self.lingers else number
        return number < self._final
