"""Lets a loop jump through a pass whose batches another thread hands it through a queue."""

from collections.abc import Callable
from typing import Any, cast

from ..later.feed import Feed
from ..later.readers import Readers
from ..later.steering import Steering
from .passes import Pass, copied

_EARLY = 3  # batches, of which a prefetcher may read some before its loop begins


class Relay:
    """A pass as the reader of the queue sees it. It stands in for the pass in a `Feed`.

    The feeder is ahead, and has given the final batch by the time that the loop comes to it. So it
    is the relay that holds that batch back, and it gives the one before it again.
    """

    def __init__(self, steering: Steering, source: Pass) -> None:
        self.origin, self.count, self._repeats = source, 0, 0
        self._readers = Readers(steering, cast(Pass, self))
        self._feed: Feed | None = None
        self._spare: object = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.origin, name)

    @property
    def head(self) -> float:
        return self.origin.head + self._repeats

    @property
    def last_common(self) -> float:
        return self.origin.last_common + self._repeats

    @property
    def has_ended(self) -> bool:
        """A loop must not wait for a cut that the feeder has run past."""
        is_read = self.tail is None or self.count >= self.origin.count + self._repeats
        return self.origin.has_ended and is_read

    def hand_on(self, item: object, put_back: Callable[[object], None]) -> object:
        self._readers.note_a_read(is_early=self.count < _EARLY)
        if self.tail is not None and not (self._feed or self.is_cut_alone):
            self._feed = self._readers.tie()
        if self._feed and self.count == self.last_common and self._feed.holds_back(self.count):
            put_back(item)
            item, self._repeats = self._spare, self._repeats + 1
        self._spare, self.count = copied(item), self.count + 1
        return item
