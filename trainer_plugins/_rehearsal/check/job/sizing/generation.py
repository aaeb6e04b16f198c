"""Runs `generate()` for a few tokens, and counts the rest by how its memory grows."""

import dataclasses
import threading
from typing import Any

import torch

from trainer_plugins._core.foreign import Function, Method
from trainer_plugins._core.stand_ins import StandIn
from trainer_plugins.simulator._interface import Allocation, Tracker, Use

_MEASURED = 3  # tokens, after which the growth is known; one more runs as the last would


@dataclasses.dataclass
class _Progress:
    """`allocated` has each GPU's memory after each token."""

    allocated: list[dict[int, int]] = dataclasses.field(default_factory=list)
    held: list[Allocation] = dataclasses.field(default_factory=list)
    skipped: int = 0


class Generation(threading.local):
    """Ends `generate()` after a few tokens, and counts memory as if it had reached its limit."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._progress: _Progress | None = None

    def stand_ins(self) -> list[StandIn]:
        module = "transformers.generation"
        return [
            StandIn(f"{module}.utils:GenerationMixin.generate", self._generate),
            StandIn(f"{module}.stopping_criteria:StoppingCriteriaList.__call__", self._is_done),
        ]

    def _generate(self, original: Method, *args: object, **kwargs: object) -> object:
        lengths, progress = set(self._tracker.lengths), _Progress()
        self._progress = progress
        try:
            output = original(*args, **kwargs)
        finally:
            self._progress = None
        if isinstance(output, torch.Tensor):
            output = ids = _lengthened(output, progress.skipped)
        else:
            output.sequences = ids = _lengthened(output.sequences, progress.skipped)
            for name in ("scores", "logits"):
                if steps := getattr(output, name, None):
                    progress.held.clear()
                    output[name] = (*steps, *(steps[-1].clone() for _ in range(progress.skipped)))
        self._tracker.lengths = lengths | {ids.shape[-1]}  # and not its single tokens
        return output

    def _is_done(
        self, original: Function, criteria: Any, ids: torch.Tensor, *args: object, **kwargs: object
    ) -> object:
        if (progress := self._progress) is None or criteria.max_length is None:
            return original(criteria, ids, *args, **kwargs)
        tracker, remaining = self._tracker, criteria.max_length - ids.shape[-1]
        progress.allocated.append({i: tracker.gpu(i).requested for i in list(tracker.gpus)})
        if len(progress.allocated) == _MEASURED and remaining > 1:
            before, now = progress.allocated[-2:]
            progress.skipped = remaining - 1
            for index in now:
                growth = max(now[index] - before.get(index, 0), 0) * progress.skipped
                progress.held.append(tracker.hold(index, growth, Use.ACTIVATIONS))
        is_done = len(progress.allocated) > _MEASURED or remaining <= 0
        return torch.full(ids.shape[:1], is_done, device=ids.device)


def _lengthened(ids: torch.Tensor, count: int) -> torch.Tensor:
    return torch.cat([ids, ids[:, -1:].expand(-1, count)], dim=1)
