"""Follows each device tensor's memory from its first byte to its release."""

import collections
import dataclasses
import enum
import threading
from array import array
from typing import Any

from trainer_plugins._core.findings.site import Site

from .allocator import Allocator, Block


class Use(enum.IntEnum):
    """What memory is for. The names are the rows of the chart."""

    WEIGHTS = enum.auto()
    GRADIENTS = enum.auto()
    OPTIMIZER_STATE = enum.auto()
    ACTIVATIONS = enum.auto()
    LOGITS = enum.auto()
    PREDICTIONS = enum.auto()
    KEPT = enum.auto()  # of each batch, by a loop
    CHECKPOINT = enum.auto()  # as it was loaded, and not taken over by a model or an optimizer
    COMMUNICATION = enum.auto()
    OTHER = enum.auto()


_USES = {use.value: use for use in Use}


@dataclasses.dataclass
class Peak:
    """The most that one GPU has held. `moment` counts the events up to then."""

    size: int = 0
    moment: int = 0
    site: Site | None = None


class Gpu:
    """One GPU's allocator and history. An event is an allocation's number, or ~number to free."""

    def __init__(self, capacity: int) -> None:
        self.allocator, self.peak = Allocator(capacity), Peak()
        self.events, self.sizes, self.uses = array("q"), array("q"), bytearray()
        self.requested = 0  # as the allocator's `allocated`, without its rounding
        self.companions: dict[int, list[Allocation]] = {}  # They are freed with that allocation
        self.most_needed = 0
        self.most_allocated = self.most_reserved = 0  # since the script last reset them

    def held(self, start: int = 0, end: int | None = None) -> set[int]:
        """The allocations that were made between two moments, and not freed by the second."""
        events = self.events[start:end]
        return {event for event in events if event >= 0} - {~event for event in events}


class Allocation:
    """Holds memory on a GPU for as long as something refers to this object."""

    __slots__ = ("_released", "block", "gpu", "number", "size")

    def __init__(self, gpu: Gpu, size: int, released: Any) -> None:
        self.gpu, self.size, self._released = gpu, size, released
        self.number = -1
        self.block: Block | None = None

    @property
    def use(self) -> Use:
        return _USES[self.gpu.uses[self.number]]

    def __del__(self) -> None:
        self._released.append((self.gpu, self.number, self.block))


class Meter:
    """Books allocations on each GPU's allocator, and remembers each GPU's peak.

    `shares` holds the part of each use that stays on this GPU, where a stand-in shards it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.gpus: dict[int, Gpu] = collections.defaultdict(lambda: Gpu(capacity))
        self.shares: dict[Use, float] = {}
        self.uncertainties: dict[str, None] = {}
        # Queued, since the garbage collector may release a tensor in the middle of an allocation.
        self._released: collections.deque[tuple[Gpu, int, Block | None]] = collections.deque()
        self._lock = threading.RLock()

    def gpu(self, index: int) -> Gpu:
        """That GPU as it is now."""
        with self._lock:
            while self._released:
                _free(*self._released.popleft())
            return self.gpus[index]

    def allocate(self, index: int, size: int, use: Use) -> Allocation:
        with self._lock:
            allocation = Allocation(self.gpu(index), size, self._released)
            self._place(allocation, use, self.shares.get(use, 1))
            return allocation

    def hold(self, index: int, size: float, use: Use) -> Allocation:
        """Count memory that the real job would hold, and no tensor here does."""
        with self._lock:
            allocation = Allocation(self.gpu(index), int(size), self._released)
            self._place(allocation, use, 1)
            return allocation

    def relabel(self, allocation: Allocation, use: Use) -> None:
        with self._lock:
            if self.shares.get(use, 1) == self.shares.get(allocation.use, 1):
                allocation.gpu.uses[allocation.number] = use
            else:
                _free(allocation.gpu, allocation.number, allocation.block)
                self._place(allocation, use, self.shares.get(use, 1))

    def _place(self, allocation: Allocation, use: Use, share: float) -> None:
        gpu, size = allocation.gpu, int(allocation.size * share)
        allocator, allocation.number = gpu.allocator, len(gpu.sizes)
        allocation.block = allocator.allocate(size) if size else None
        gpu.events.append(allocation.number)
        gpu.sizes.append(size)
        gpu.uses.append(use)
        gpu.requested += size
        gpu.most_needed = max(gpu.most_needed, allocator.needed)
        gpu.most_allocated = max(gpu.most_allocated, allocator.allocated)
        gpu.most_reserved = max(gpu.most_reserved, allocator.reserved)
        if allocator.allocated > gpu.peak.size:
            gpu.peak = Peak(allocator.allocated, len(gpu.events), Site.of_caller())


def _free(gpu: Gpu, number: int, block: Block | None) -> None:
    gpu.events.append(~number)
    gpu.companions.pop(number, None)
    gpu.requested -= gpu.sizes[number]
    if block is not None:
        gpu.allocator.free(block)
