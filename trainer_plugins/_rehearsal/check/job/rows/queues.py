"""Keeps a job from waiting for batches that we cut, where a thread feeds a queue from a loader."""

import collections
import copy
import math
import queue
import threading
import time
import weakref
from typing import Any

from trainer_plugins._core.foreign import Method
from trainer_plugins._core.patching import Patches

from ..later.loop import Loop
from ..later.steering import Steering
from .passes import Pass
from .relay import Relay

_WAIT_SECONDS = 1  # for a feeder to mark the end, which its reader may be waiting for


class Queues:
    """Knows which queue is fed from which pass, and fills in for the batches that we have cut.

    A reader that counts its batches would wait for ever. It gets the last batch again instead.
    """

    def __init__(self, steering: Steering) -> None:
        self._steering, self._feeder = steering, threading.local()
        # The pass of each item that is in a queue, by its id. One object may be there twice.
        self._origins = collections.defaultdict[int, list[Pass]](list)
        self._relays = weakref.WeakKeyDictionary[queue.Queue[Any], Relay]()
        self._passes = weakref.WeakKeyDictionary[queue.Queue[Any], list[Pass]]()
        self._last = weakref.WeakKeyDictionary[queue.Queue[Any], tuple[object, float]]()
        self._given = collections.Counter[Pass]()
        self._unbound = weakref.WeakSet[threading.Thread]()  # feeders that no full queue stops
        self._bounds = weakref.WeakKeyDictionary[queue.Queue[Any], int]()  # that we have lifted
        self._readers = weakref.WeakKeyDictionary[queue.Queue[Any], list[Loop]]()  # the innermost
        self._has_ended = False

    def install(self, patches: Patches) -> None:
        patches.wrap(queue.Queue, "put", self._put)
        patches.wrap(queue.Queue, "get", self._get)

    def is_fed_from(self, current: Pass) -> bool:
        """Called in the feeder's thread, before each batch."""
        self._feeder.current = current
        return any(current in passes for passes in list(self._passes.values()))

    def end_the_feeders(self) -> None:
        """Python aborts if a daemon is inside torch at its exit. The real one would be waiting."""
        self._has_ended = True
        for feeder in self._unbound - {threading.current_thread()}:
            feeder.join(_WAIT_SECONDS)

    def _put(self, put: Method, target: queue.Queue[Any], item: object, *a: Any, **kw: Any) -> None:
        if self._has_ended and threading.current_thread() in self._unbound:
            raise SystemExit
        if (current := getattr(self._feeder, "current", None)) and not current.has_ended:
            self._passes[target] = [*dict.fromkeys([*self._passes.get(target, ()), current])]
            self._last[target] = item, time.monotonic()
            if type(vars(target).get("queue")) is collections.deque:  # Its items keep their order.
                self._origins[id(item)].append(current)
            if current.tail is not None:
                self._bounds.setdefault(target, target.maxsize)
                target.maxsize = 0
            self._wait_for_room(target)
        put(target, item, *a, **kw)

    def _wait_for_room(self, target: queue.Queue[Any]) -> None:
        """A queue's bound holds only while its reader's loop runs, since we may end that early."""
        if (bound := self._bounds.get(target, 0)) and threading.current_thread().daemon:
            self._unbound.add(threading.current_thread())
        while 0 < bound <= target.qsize() and not self._has_ended:
            if not any(loop.frame for loop in self._readers.get(target, ())):
                return
            time.sleep(0.001)

    def _get(
        self,
        get: Method,
        source: queue.Queue[Any],
        block: bool = True,
        timeout: float | None = None,
    ) -> object:
        if source in self._passes:
            self._readers[source] = self._steering.thread.loops[-1:]
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while block and source.empty() and (passes := self._passes.get(source)):
            if time.monotonic() > deadline:
                raise queue.Empty
            cut = [p for p in passes if p.count + self._given[p] < p.length and p.tail is not None]
            item, since = self._last[source]
            if passes[-1].has_ended and not cut:
                break
            if passes[-1].has_ended and time.monotonic() > since + _WAIT_SECONDS:
                self._given[cut[0]] += 1
                with source.mutex:  # The reader may call `task_done()` for it.
                    source.unfinished_tasks += 1
                return copy.copy(item)
            time.sleep(0.001)
        return self._hand_on(source, get(source, block, timeout))

    def _hand_on(self, source: queue.Queue[Any], item: object) -> object:
        if source not in self._passes or not (origins := self._origins.get(id(item))):
            return item
        current = origins.pop(0)
        relay = self._relays.get(source)
        if relay is None or relay.origin is not current:
            relay = self._relays[source] = Relay(self._steering, current)

        def put_back(item: object) -> None:
            with source.mutex:
                self._origins[id(item)].insert(0, current)
                source.queue.appendleft(item)
                source.unfinished_tasks += 1

        return relay.hand_on(item, put_back)
