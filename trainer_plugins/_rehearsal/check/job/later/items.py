"""Reads the items that a jump skips, so that a `for` goes on with the real run's item.

A job that cuts its own batches has no loader for us to survey. This way it still comes to its last
batch, which is often short, and we learn how long its generator is.
"""

import ast
import collections
import itertools
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainer_plugins._core.frames import users_frame
from trainer_plugins._core.syntax import nodes_around

from .reading import has_exit

_MAX_READ = 10**6  # items for one jump
_END = object()


class ReadingLimits:
    """Tells when the loops of a process may read ahead, and for how long."""

    seconds = 5.0  # that are left. A generator may open a file for each item.

    def __init__(self) -> None:
        self._earlier_workers = _workers()

    @property
    def allow_it(self) -> bool:
        """A worker that makes the items may wait for what the skipped iterations would hand it.

        Ranks would read different amounts in the time that they have, and end apart.
        """
        from trainer_plugins._core import peers

        return self.seconds > 0 and _workers() <= self._earlier_workers and not peers.has_peers()


class Items:
    """The items of one `for`. `current` is that of the iteration which is about to run.

    Before a jump, `read_on` reads as far as its target and keeps the last few items. `skip` then
    makes one of those the current one. `lag` counts the skipped iterations that took no item.
    `progress` rises when the job uses its model or reads a loader. An iterator that does either is
    not read on: its items would come from old weights, or from a pass that we steer.
    """

    current: Any = None
    lag = 0
    _is_plain = True  # It has never raised `progress`.

    def __init__(self, iterable: Iterable[Any], progress: Callable[[], int]) -> None:
        self._iterator, self._progress = iter(iterable), progress
        self._kept = collections.deque[Any]()  # read, and after the current one
        self._dropped = 0  # by `read_on`, for the jump that follows it

    def take_the_next(self) -> bool:
        """Returns False at the end."""
        self.current = None  # A batch is freed before the next is made, as in a plain `for`.
        self.current = self._kept.popleft() if self._kept else self._read()
        return self.current is not _END

    def _read(self) -> object:
        before, item = self._progress(), next(self._iterator, _END)
        self._is_plain &= self._progress() == before
        return item

    @property
    def read_ahead(self) -> int:
        return self._dropped + len(self._kept)

    def can_read_on(self) -> bool:
        return self._is_plain and not self.lag and not _is_endless(self._iterator)

    def read_on(self, distance: float, keep: int, limits: ReadingLimits) -> int | None:
        """Returns how many items are left, with the current one, if they end within `distance`."""
        count, deadline = 1 + len(self._kept), time.monotonic() + limits.seconds
        last = min(distance, _MAX_READ)
        window = collections.deque([self.current, *self._kept], max(keep, count))
        try:
            while count <= last and self._is_plain and time.monotonic() < deadline:
                if (item := self._read()) is _END:
                    self._iterator = iter(())  # The job's own may begin a new epoch if asked again.
                    return count
                window.append(item)
                count += 1
        finally:
            limits.seconds, self._dropped = deadline - time.monotonic(), count - len(window)
            self.current, self._kept = window.popleft(), window
        return None

    def skip(self, iterations: int) -> None:
        self.lag, self._dropped = self.lag + iterations - self._dropped, 0
        while self.lag > 0 and self._kept:
            self.current, self.lag = self._kept.popleft(), self.lag - 1


ITERATING = (Items.__init__.__code__, Items._read.__code__)  # Only these run the job's iterator.


def _workers() -> set[object]:
    """This process's children, and its other threads that are in the user's code."""
    threads = {thread for thread, top in sys._current_frames().items() if users_frame(top)}
    return {*multiprocessing.active_children(), *threads - {threading.get_ident()}}


def _is_endless(source: object) -> bool:
    """Whether that is plain to see. To read any other endless source only wastes our time."""
    if type(source) in (enumerate, zip):
        parts = (part for part in source.__reduce__()[1] if isinstance(part, Iterator))
        return all(map(_is_endless, parts))
    if frame := getattr(source, "gi_frame", None):
        loops = (node for node in nodes_around(frame) if isinstance(node, ast.While))
        return any(isinstance(x.test, ast.Constant) and not has_exit(ast.walk(x)) for x in loops)
    return isinstance(source, itertools.count | itertools.cycle)
