"""Extends memory that grows with each batch of a loop to the batches that the cut leaves out."""

import itertools
import math
import statistics

from trainer_plugins.simulator._interface import Tracker, Use, add_uncertainty

_TO_NOTICE, _TO_BE_SURE = 3, 16  # batches. What outlasts so many is taken to stay.
_WORTH_A_LOOK = 0.01  # of the card


class Growth:
    """Measures what each batch of one loop leaves on the GPU.

    The first batch does not count, since it also makes lasting state such as the optimizer's.
    """

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._moments: list[dict[int, int]] = []  # of each GPU, between one batch and the next

    def tick(self) -> None:
        if len(self._moments) <= _TO_BE_SURE:
            gpus = {index: self._tracker.gpu(index) for index in list(self._tracker.gpus)}
            self._moments.append({index: len(gpu.events) for index, gpu in gpus.items()})

    def needs_more(self, skipped: float) -> bool:
        """Whether the loop should go on, to show if its memory grows."""
        left = sum(size for _, _, size in self._left_behind())
        is_growing = left and left * skipped > _WORTH_A_LOOK * self._tracker.capacity
        return bool(skipped) and len(self._moments) <= (_TO_BE_SURE if is_growing else _TO_NOTICE)

    def extend(self, skipped: float) -> None:
        """Hold what the skipped batches would leave, for as long as the others' leavings stay."""
        if len(self._moments) > _TO_BE_SURE:
            for index, number, size in self._left_behind():
                if skipped == math.inf:
                    add_uncertainty(
                        f"a loop of unknown length keeps {size:,} bytes of each batch on the GPU"
                    )
                else:
                    held = self._tracker.hold(index, size * skipped, Use.KEPT)
                    self._tracker.gpu(index).companions[number] = held

    def _left_behind(self) -> list[tuple[int, int, int]]:
        """For each GPU where every batch has left something: one allocation, and the usual size."""
        moments, found = self._moments[1:-1], []
        if len(moments) > 1:
            for index in moments[0]:
                gpu = self._tracker.gpu(index)
                held, starts = gpu.held(moments[0][index]), [moment[index] for moment in moments]
                by_batch = [
                    held.intersection(gpu.events[a:b]) for a, b in itertools.pairwise(starts)
                ]
                if all(by_batch):
                    sizes = [sum(gpu.sizes[number] for number in numbers) for numbers in by_batch]
                    largest = max(by_batch[-1], key=gpu.sizes.__getitem__)
                    found.append((index, largest, int(statistics.median(sizes))))
        return found
