"""Tells what a changed job would need, by replaying the recorded allocations at other sizes."""

import bisect
from collections.abc import Callable

from trainer_plugins.simulator._interface import Allocator, Block, Tracker, Use

from .observer import Observer, Stage

_GROWS_WITH_THE_BATCH = (Use.ACTIVATIONS, Use.LOGITS)
_LORA = 0.01  # of the weights, which adapters of a usual rank train
Scale = Callable[[int, int], float]  # by an allocation's number and use


class Forecast:
    """Plays one GPU's recorded allocations through a new allocator, with some of them scaled.

    Each need that it returns includes the allocator's slack, and not the CUDA context.
    """

    def __init__(self, tracker: Tracker, observer: Observer, index: int) -> None:
        self._gpu, self._capacity = tracker.gpu(index), tracker.capacity
        self._observer, self._stretches = observer, list(observer.stretches(index))
        self._recomputable = observer.recomputable[index]

    def stage_at(self, moment: int) -> Stage:
        return next(stage for _, end, stage in self._stretches if moment <= end)

    def needs(
        self, scale: Scale = lambda number, use: 1, only: Stage | None = None
    ) -> dict[Stage, int]:
        """Each stage's need, if the allocations of one stage or of all are scaled."""
        gpu, allocator = self._gpu, Allocator(self._capacity)
        blocks: dict[int, Block] = {}
        needs: dict[Stage, int] = {}
        for start, end, stage in self._stretches:
            need, is_scaled = needs.get(stage, 0), only in (None, stage)
            for event in gpu.events[start:end]:
                if event >= 0:
                    factor = scale(event, gpu.uses[event]) if is_scaled else 1
                    if size := int(gpu.sizes[event] * factor):
                        blocks[event] = allocator.allocate(size)
                        need = max(need, allocator.needed)
                elif ~event in blocks:
                    allocator.free(blocks.pop(~event))
            needs[stage] = need
        return needs

    def most_that_fits(self, stage: Stage, now: int) -> int:
        """Returns the largest batch size or row length below `now` that fits, or 0 if none does."""

        def is_too_large(size: int) -> bool:
            def scale(number: int, use: int) -> float:
                return size / now if use in _GROWS_WITH_THE_BATCH else 1

            return self.needs(scale, only=stage)[stage] > self._capacity

        return bisect.bisect_left(range(1, now), True, key=is_too_large)

    def with_checkpointing(self) -> int:
        """Returns the need if all layers together held only what one of them holds now."""
        part = 1 / max(self._observer.layer_count, 1)

        def scale(number: int, use: int) -> float:
            return part if number in self._recomputable and use != Use.COMMUNICATION else 1

        return max(self.needs(scale).values())

    def with_lora(self) -> int:
        trained = Use.GRADIENTS, Use.OPTIMIZER_STATE
        return max(self.needs(lambda number, use: _LORA if use in trained else 1).values())
