"""Drives one run of a loop in the user's code, so that it can skip iterations or end early."""

import functools
import math
import numbers
from collections.abc import Callable, Generator, Iterable, Sized
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from trainer_plugins._core.findings.finding import short_path
from trainer_plugins._core.frames import locals_of

from .counters import Counts, Pace
from .feed import Feed
from .items import Items
from .reading import is_in_a_trainer, iterators_before, length_in, sequence_in

if TYPE_CHECKING:
    from ..rows.passes import Pass, Stack
    from ..sizing.growth import Growth
    from .exits import EvaluationExits
    from .steering import Steering


class LoopSite(NamedTuple):
    """A loop in the source. `head` is what a `for` reads, and `name` the first that it sets."""

    file: str
    first_line: int
    last_line: int
    head: str = ""
    name: str = ""
    bound: tuple[str, ...] = ()  # all names that it sets
    has_exit: bool = False
    awaits: bool = False

    @property
    def place(self) -> str:
        return f"{short_path(self.file)}:{self.first_line}"


class Loop:
    """One run of one of the user's loops. A `for` takes its items through `items`.

    Until an optimizer steps inside it, it only counts. From then on it asks the steering before
    each iteration whether to run it, skip ahead or end. `iteration` counts as the real run would,
    and `feed` ties it to the pass over a loader that it reads.
    """

    pace: Pace | None = None  # set once it is known to train
    feed: Feed | None = None
    growth: "Growth | None" = None  # of the GPU's memory, if it trains in the full-size run
    exits: "EvaluationExits | None" = None  # if it reads a loader before it is known to train
    passes = 0  # to which it has been tied
    skip: "Callable[[Loop], int] | None" = None  # tells how many items an evaluation leaves out
    counts: tuple[int, Counts] | None = None  # an iteration after a step, and the counts then
    iteration = target = -1  # It runs on to the iteration `target` before it jumps again.
    source: Items | None = None  # of a `for`
    ahead = 0  # iterations that it has skipped
    prefetched = 0  # items that its reader may have taken from a loader before it began
    needs_its_last = False  # It jumps to its last iteration, even if the job counts none.
    has_own_items = False  # They come from a list, or are more than an index.
    has_stepped = is_exhausted = False
    end = math.inf
    _sequence: Sized | None = None  # that a `for` reads, which may come from any call

    def __init__(self, steering: "Steering", site: LoopSite, frame: FrameType | None) -> None:
        self._steering, self.site, self.frame = steering, site, frame
        self._code = frame and frame.f_code
        self.collectives = steering.count_collectives()  # that the job had made when it began

    def __enter__(self) -> "Loop":
        # Among other tasks, a loop cannot tell whose step it sees, or who waits for its items.
        if not self.site.awaits or _is_the_only_task():
            self._steering.thread.loops.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._steering.leave(self)
        self.frame = self.source = self.exits = self._sequence = None

    @functools.cached_property
    def length(self) -> float:
        """Its iterations, as far as its sequence or its first line tells."""
        if self._sequence is not None:
            return len(self._sequence)
        if self.frame is None or not self.site.head:
            return math.inf
        names = self.frame.f_globals | locals_of(self.frame)
        return length_in(
            self.site.head, names, iterators_before(self.site.file, self.site.first_line)
        )

    @property
    def is_fed(self) -> bool:
        """Whether its pass decides how far it goes."""
        return self.feed is not None and self.feed.is_running

    def holds(self, stack: "Stack") -> bool:
        """Whether an error with that traceback arose inside it."""
        lines = range(self.site.first_line, self.site.last_line + 1)
        if self._code is None:  # It is a trainer's.
            return is_in_a_trainer(stack)
        is_there = any(frame.f_code is self._code and line in lines for frame, line in stack)
        return is_there and not self.is_exhausted

    def items(self, iterable: Iterable[Any]) -> Generator[Any, None, None]:
        with self:
            self._sequence = sequence_in(iterable)
            self.source = source = Items(iterable, lambda: self._steering.thread.progress)
            while True:
                self.iteration += 1
                for _ in range(self.skip(self) if self.skip else 0):
                    self.iteration += source.take_the_next()
                if not source.take_the_next():
                    self.note_the_end(self.iteration)
                    return
                if self.pace is not None:
                    is_an_index = type(source.current) is int
                    self.has_own_items = not is_an_index or type(iterable) in (list, tuple)
                    self._note_the_index(self.pace, _index_in(self._shifted(source.current)))
                    if not self._steering.begin_iteration(self):
                        return
                yield self._shifted(source.current) if source.lag else source.current

    def can_read_on(self) -> bool:
        """Whether a jump is to read the items that it skips. A loader's pass skips its own.

        Numbers cost little to read, and show where a loop of unknown length ends.
        """
        if not self.source or self.passes:
            return False
        is_innermost = self.pace is not None and not self.pace.holds_a_loop
        finds_the_end = self.length == math.inf and _is_numbers(self.source.current)
        is_wanted = finds_the_end or (self.has_own_items and is_innermost)
        return is_wanted and self.source.can_read_on()

    def jump(self, iterations: int) -> None:
        self.iteration += iterations
        self.ahead += iterations
        if self.growth:
            self.growth.extend(iterations)
        if self.source:
            self.source.skip(iterations)

    def take_a_stride(self) -> bool:
        """Returns whether the iteration that has just run ended a step, or a round of steps."""
        has_stepped, self.has_stepped = self.has_stepped, False
        if has_stepped and self.feed:
            self.feed.note_a_step()
        if not (self.pace and self.pace.rounds.stepped):
            return has_stepped
        leader, ends_a_round = self.pace.rounds.leader, self.pace.rounds.end_step()
        if self.pace.rounds.leader != leader:
            self.pace.forget_the_stride()
            self.counts = None
        return ends_a_round

    def note_the_end(self, iterations: int) -> None:
        self.is_exhausted = True
        if self.pace is not None:
            self.pace.length = iterations
            is_cut = self.ahead or (self.feed and self.feed.source.tail is not None)
            if not is_cut or iterations == self.end:
                self.pace.true_length = iterations

    def reads(self, source: "Pass") -> bool:
        return self.feed is not None and self.feed.source is source

    def tie_to(self, feed: Feed) -> None:
        self.feed, self.end = feed, math.inf
        self.passes += 1

    def detach(self) -> None:
        """Goes on as a loop with no loader, of which it keeps only the length."""
        assert self.feed is not None
        assert self.pace is not None
        if self.feed.is_measured and self.feed.end < math.inf:
            self.pace.true_length = self.feed.end
        self.feed = None

    def likely_end(self) -> float:
        """A stream or a generator is taken to be as long as in the loop's last run."""
        fed = self.feed.end if self.is_fed and self.feed else math.inf
        is_unknown = min(self.length, fed) == math.inf
        if is_unknown and self.pace and self.iteration < self.pace.true_length:
            self.length = self.pace.true_length
        return min(self.length, fed)

    def _note_the_index(self, pace: Pace, index: int | None) -> None:
        if index is not None and self.site.name != "_":
            # As a float it must rise evenly, for sizes such as 1, 2, 4 and 8 are no index.
            pace.index.add(float(index), {self.site: self.iteration}, may_refute=True)

    def _shifted(self, item: Any) -> Any:
        """The item, with the index that it would have after the iterations that took none."""
        if type(item) is tuple and item:
            return (self._shifted(item[0]), *item[1:])
        pace = self.pace.index.paces.get(self.site, 1) if self.pace else math.nan
        if type(item) is not int or math.isnan(pace) or not self.source:
            return item
        return item + round(pace * self.source.lag)


def _is_the_only_task() -> bool:
    import asyncio

    try:
        return len(asyncio.all_tasks()) == 1
    except RuntimeError:  # Another library, such as trio, runs the coroutine.
        return False


def _is_numbers(item: object) -> bool:
    return all(map(_is_numbers, item)) if type(item) is tuple else isinstance(item, numbers.Real)


def _index_in(item: Any) -> int | None:
    if type(item) is tuple and item:
        return _index_in(item[0])
    return item if type(item) is int else None
