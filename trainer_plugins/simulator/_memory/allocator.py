"""Does the bookkeeping of torch's caching allocator for one GPU, with its default settings."""

import bisect

from trainer_plugins._core.cards import MIB

_GRAIN = 512
# A request up to the first size shares a segment of the second with others.
_SMALL, _SMALL_SEGMENT, _MEDIUM, _MEDIUM_SEGMENT = MIB, 2 * MIB, 10 * MIB, 20 * MIB


class Block:
    """A stretch of one segment, linked to its neighbours there."""

    __slots__ = ("address", "after", "before", "is_free", "is_small", "size")

    def __init__(self, address: int, size: int, is_small: bool) -> None:
        self.address, self.size, self.is_small, self.is_free = address, size, is_small, True
        self.before: Block | None = None
        self.after: Block | None = None

    @property
    def is_whole_segment(self) -> bool:
        return self.before is None and self.after is None


class Allocator:
    """Splits and joins blocks as torch's allocator does, without any real memory.

    It never fails. Past `capacity` it goes on, so that we learn how much the job needs.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._next_address = capacity, 0
        self._pools: dict[bool, list[tuple[int, int, Block]]] = {True: [], False: []}
        self.allocated = self.reserved = 0
        self.needed = 0  # the segments that hold a tensor, and so cannot go back to the driver

    def allocate(self, size: int) -> Block:
        size = _rounded(size, _GRAIN)
        pool = self._pools[size <= _SMALL]
        position = bisect.bisect_left(pool, (size,))
        block = pool.pop(position)[2] if position < len(pool) else self._new_segment(size)
        if block.is_whole_segment:
            self.needed += block.size
        if block.size - size > (0 if block.is_small else _SMALL):
            rest = Block(block.address + size, block.size - size, block.is_small)
            _link(rest, block.after)
            _link(block, rest)
            block.size = size
            self._offer(rest)
        block.is_free = False
        self.allocated += block.size
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        block.is_free = True
        if (after := block.after) is not None and after.is_free:
            self._withdraw(after)
            block.size += after.size
            _link(block, after.after)
        if (before := block.before) is not None and before.is_free:
            self._withdraw(before)
            before.size += block.size
            _link(before, block.after)
            block = before
        if block.is_whole_segment:
            self.needed -= block.size
        self._offer(block)

    def empty_cache(self) -> None:
        for pool in self._pools.values():
            pool[:] = [entry for entry in pool if not entry[2].is_whole_segment]
        self.reserved = self.needed

    def _new_segment(self, request: int) -> Block:
        size = _rounded(request, _SMALL_SEGMENT)
        if _SMALL < request < _MEDIUM:
            size = _MEDIUM_SEGMENT
        if self.reserved > self.needed and self.reserved + size > self._capacity:
            self.empty_cache()
        self.reserved += size
        self._next_address -= size  # as the driver hands them out
        return Block(self._next_address, size, request <= _SMALL)

    def _offer(self, block: Block) -> None:
        bisect.insort(self._pools[block.is_small], (block.size, block.address, block))

    def _withdraw(self, block: Block) -> None:
        pool = self._pools[block.is_small]
        del pool[bisect.bisect_left(pool, (block.size, block.address))]


def _link(block: Block, after: Block | None) -> None:
    block.after = after
    if after is not None:
        after.before = block


def _rounded(size: int, grain: int) -> int:
    return max(-(-size // grain), 1) * grain
