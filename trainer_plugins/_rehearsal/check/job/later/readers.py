"""Finds which of the user's loops read a pass over a loader, and how far they would read it."""

import math
from types import GeneratorType
from typing import TYPE_CHECKING

from trainer_plugins._core.frames import frames, locals_of, owner_of

from .exits import EvaluationExits
from .feed import Feed
from .loop import Loop
from .steering import Steering

if TYPE_CHECKING:
    from ..rows.passes import Pass

_MAX_PASSES = 3  # that a loop follows one after another, once the job has done enough steps


class Readers:
    """The loops around one pass.

    Attributes:
        loops: Those that were running at its first batch, innermost first.
        ahead: The batches that they hold beyond the one that runs.
    """

    def __init__(self, steering: Steering, source: "Pass") -> None:
        self._steering, self._source = steering, source
        self._begun_in = self._running()
        self._feeds: dict[Loop, Feed] = {}  # of each loop that may read it, innermost first
        self.loops: list[Loop] = []
        self.ahead: int | None = None

    def _running(self) -> list[Loop]:
        return self._steering.thread.loops[::-1]

    def note_a_read(self, *, is_early: bool) -> None:
        """The job asks for a batch. While it `is_early`, the loop that reads it may yet begin."""
        source = self._source
        if not source.count:
            self.loops = self._running()
            for loop in (loop for loop in self.loops[:1] if not loop.pace):
                loop.exits = loop.exits or EvaluationExits(loop)
        if is_early:  # A prefetcher reads first outside its loop.
            self._feeds = {x: self._feeds.get(x) or Feed(x, source) for x in self._running()}
        for feed in self._feeds.values():
            feed.note_a_read()
        stack = frames() if source.count <= 1 else ()
        for loop in (owner_of(frame) for frame in stack if frame.f_code is Loop.items.__code__):
            # A `for` takes its first item from this pass.
            if loop.iteration == 0 and source.count <= loop.prefetched and loop in self._feeds:
                if loop.feed:
                    loop.feed.zipped.add(source)
                else:
                    loop.tie_to(self._feeds[loop])

    def note_the_first_forward(self) -> None:
        self.ahead = self._source.count - 1
        # A loop that does not run the model is in a helper that only reads.
        self.loops = [loop for loop in self.loops if loop in self._steering.thread.loops]

    @property
    def outermost(self) -> Loop | None:
        """Of the loops that have read the pass in several iterations."""
        return next((x for x, feed in reversed(self._feeds.items()) if feed.has_iterated), None)

    def reach(self) -> float:
        """Returns how many batches they would read from the pass in the real run."""
        outermost, count = self.outermost, self._source.count
        loops = [x for x in dict.fromkeys([outermost, *self.loops]) if x and x.frame]
        if not loops or (loops[0] in self._begun_in and not outermost):
            return math.inf  # Code that we do not follow reads it, as `map()` does.
        reach = 1.0
        for loop in loops:
            is_older = loop not in self._begun_in or _reads_an_older_generator(loop)
            if loop is not loops[0] and not is_older and count <= reach:
                break  # each iteration of this loop may begin another pass
            per_iteration = max(reach, (count - (self.ahead or 0)) // (loop.iteration + 1))
            left = min(loop.length - loop.iteration, self._steering.iterations_until_exit(loop) + 1)
            reach = (loop.iteration + left) * per_iteration
        return reach

    def tie(self) -> Feed | None:
        """At the cut, returns the feed of the training loop that is to jump through the pass."""
        for loop in self._steering.thread.nest[::-1]:
            if (feed := self._feeds.get(loop)) and feed.has_iterated:
                if loop.feed and loop.feed.keeps_step_with(feed):
                    return loop.feed
                if self._source.plan.ends and self._may_tie(loop):
                    loop.tie_to(feed)
                    return feed
        return None

    def _may_tie(self, loop: Loop) -> bool:
        """A loop with an end of its own, or one that cycles for ever, does better to jump alone."""
        if loop.feed and not loop.feed.source.has_ended:
            return False
        if loop.feed and self._source in loop.feed.zipped:  # The loader beside it was cycled.
            return True
        if loop.length < math.inf:
            return False
        if not (loop.feed and self._steering.is_due()):
            return True
        has_an_exit = self._steering.iterations_until_exit(loop) < math.inf
        return loop.passes < _MAX_PASSES and not has_an_exit


def _reads_an_older_generator(loop: Loop) -> bool:
    """Whether a generator is running that was made before the loop's current iteration."""
    names = loop.frame.f_globals | locals_of(loop.frame) if loop.frame else {}
    running = (n for n, value in names.items() if type(value) is GeneratorType and value.gi_running)
    return not set(running) <= set(loop.site.bound)
