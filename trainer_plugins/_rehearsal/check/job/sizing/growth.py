"""Extends memory that grows with each iteration of a loop to the iterations that we leave out."""

import itertools
import math
import statistics
from typing import NamedTuple

from trainer_plugins.simulator._interface import Tracker, Use, add_uncertainty, counts

_TO_NOTICE, _TO_BE_SURE = 3, 16  # iterations
_WORTH_A_LOOK = 0.01  # of the card
# What a loop may take to show that it really fills the card: about ten seconds.
_MAX_ITERATIONS, _MAX_KERNELS = 1024, 100_000


class _Mark(NamedTuple):
    """One GPU between two iterations."""

    moment: int
    requested: int


class _Leavings(NamedTuple):
    """What each iteration leaves on one GPU: its usual size, and one of the allocations."""

    gpu: int
    size: int
    allocation: int


class Growth:
    """Measures what each iteration of one loop leaves on the GPU, and holds it for skipped ones.

    A loop may empty its list, or keep a bounded queue. So one that would fill the card runs on
    until it does or stops growing, as far as that is affordable. Only the rest is extended.
    The first iteration does not count, since it also makes lasting state such as the optimizer's.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._kernels = tracker, counts.kernels
        self._marks: list[dict[int, _Mark]] = []
        self._leavings: list[_Leavings] | None = None  # once the measuring is over

    def tick(self) -> None:
        if self._leavings is None and len(self._marks) <= _MAX_ITERATIONS:
            gpus = {index: self._tracker.gpu(index) for index in list(self._tracker.gpus)}
            self._marks.append({i: _Mark(len(g.events), g.requested) for i, g in gpus.items()})

    def needs_more(self, skipped: float) -> bool:
        """Whether the loop should go on, to show if its memory grows and how far."""
        if self._leavings is not None or not skipped:
            return False
        if len(self._marks) <= _TO_NOTICE:
            return True
        if len(self._marks) <= _TO_BE_SURE:
            rise = sum(self._rises().values())
            return rise > 0 and rise * skipped > _WORTH_A_LOOK * self._tracker.capacity
        if len(self._marks) > _MAX_ITERATIONS or counts.kernels - self._kernels > _MAX_KERNELS:
            return False
        # A look reads every allocation so far, so it is taken only now and then.
        return len(self._marks) % _TO_BE_SURE != 1 or self._may_overflow(skipped)

    def extend(self, skipped: float) -> None:
        """Hold what the skipped iterations would leave, while the others' leavings stay."""
        if not skipped > 0:
            return
        if self._leavings is None:
            is_sure = len(self._marks) > _TO_BE_SURE
            self._leavings = self._left_behind() if is_sure else []
            if is_sure and not self._leavings and self._may_overflow(skipped):
                add_uncertainty("memory rose in each iteration of a loop, and may go on rising")
        for index, size, allocation in self._leavings:
            gpu = self._tracker.gpu(index)
            if ~allocation in gpu.events:  # The loop has let go of it, so its peak has been seen.
                continue
            if skipped == math.inf:
                add_uncertainty(
                    f"a loop of unknown length keeps {size:,} bytes of each batch on the GPU"
                )
                continue
            add_uncertainty(
                "a loop keeps tensors on the GPU, and is taken to go on as in its first "
                "iterations. What is later made of them is counted for those alone"
            )
            held = self._tracker.hold(index, size * skipped, Use.KEPT)
            gpu.companions.setdefault(allocation, []).append(held)

    def _may_overflow(self, skipped: float) -> bool:
        """Whether a GPU that is not yet full would be, if it went on rising in each iteration."""
        for index, rise in self._rises().items():
            room = self._tracker.capacity - self._tracker.gpu(index).most_needed
            if rise and 0 <= room < rise * skipped < math.inf:
                return True
        return False

    def _rises(self) -> dict[int, int]:
        """What each iteration adds, by GPU. A tensor that is joined anew rises and leaves none."""
        rises = {each.gpu: each.size for each in self._left_behind()}
        for index in self._marks[1].keys() - rises.keys():
            levels = [marks[index].requested for marks in self._marks[1:]]
            rises[index] = max(min(b - a for a, b in itertools.pairwise(levels)), 0)
        return rises

    def _left_behind(self) -> list[_Leavings]:
        """The GPUs on which every iteration has left something."""
        marks, found = self._marks[1:-1], []
        for index in marks[0] if len(marks) > 1 else ():
            gpu, starts = self._tracker.gpu(index), [each[index].moment for each in marks]
            held = gpu.held(starts[0])
            by_iteration = [
                held.intersection(gpu.events[a:b]) for a, b in itertools.pairwise(starts)
            ]
            if all(by_iteration):
                sizes = [sum(gpu.sizes[number] for number in numbers) for numbers in by_iteration]
                largest = max(by_iteration[-1], key=gpu.sizes.__getitem__)
                found.append(_Leavings(index, int(statistics.median(sizes)), largest))
        return found
