"""Runs a trainer's loops for as few batches as show their peak."""

import functools
from collections.abc import Callable, Sized
from typing import Any

import torch

from trainer_plugins._core.foreign import Method, Trainer
from trainer_plugins._core.stand_ins import StandIn
from trainer_plugins._core.torch_compat import tensors_in
from trainer_plugins.simulator._interface import Allocation, Tracker, Use, add_uncertainty

from ....cut.evaluation import is_too_large
from ..coverage import cap
from ..trainers import EVALUATED_AT_FULL_SIZE as _BATCHES
from .observer import Observer, Stage


class Trainers:
    """Marks a trainer's training and evaluation as stages of the run.

    An evaluation runs two batches. We hold memory for the results that its other batches would
    gather.
    """

    def __init__(self, tracker: Tracker, observer: Observer) -> None:
        self._tracker, self._observer = tracker, observer
        self._skipped = 0  # batches whose results would be on the GPU beside those that run
        self._rows = 0
        self._held: dict[int, Allocation] = {}  # for them, by the id of their container
        self._sizes: dict[int, list[int]] = {}  # of the results of those that run
        self.is_running = self.finds_its_batch_size = False

    def stand_ins(self) -> list[StandIn]:
        trainer = "transformers.trainer:Trainer"
        container = "transformers.trainer_pt_utils:EvalLoopContainer"
        return [
            StandIn(f"{trainer}.train", self._train),
            StandIn("accelerate.utils.memory:find_executable_batch_size", self._find_a_batch_size),
            StandIn(f"{trainer}.evaluation_loop", self._evaluate),
            StandIn(f"{container}.add", self._gather, is_optional=True),
            StandIn(f"{container}.to_cpu_and_numpy", self._unload, is_optional=True),
        ]

    def _in_stage(
        self, name: str, option: str, trainer: Trainer, call: Callable[[], object]
    ) -> Any:
        outer, was_running = self._observer.stage, self.is_running
        self._observer.begin(Stage(name, option, getattr(trainer.args, option)))
        self.is_running = True
        try:
            return call()
        finally:
            self._observer.begin(outer)
            self.is_running = was_running

    def _find_a_batch_size(self, original: Method, /, *args: object, **kwargs: object) -> object:
        """A trainer's `auto_find_batch_size` comes here too."""
        self.finds_its_batch_size = True
        return original(*args, **kwargs)

    def _train(self, original: Method, trainer: Trainer, *args: object, **kwargs: object) -> object:
        # Later micro-batches of a step hold no more than the second.
        if trainer.args.gradient_accumulation_steps > _BATCHES:
            cap(trainer.args, "gradient_accumulation_steps", _BATCHES)
        call = functools.partial(original, trainer, *args, **kwargs)
        return self._in_stage("training", "per_device_train_batch_size", trainer, call)

    def _evaluate(
        self, original: Method, trainer: Trainer, loader: Any, *args: object, **kwargs: object
    ) -> object:
        dataset, settings = getattr(loader, "dataset", None), trainer.args
        rows = self._rows = len(dataset) if isinstance(dataset, Sized) else 0
        if not rows:
            add_uncertainty("the evaluation set has no length, and may gather more logits")
        batches = len(loader) if rows else _BATCHES
        gathered = min(batches, settings.eval_accumulation_steps or batches)
        is_by_batch = getattr(settings, "batch_eval_metrics", False)
        self._skipped = 0 if is_by_batch else max(gathered - _BATCHES, 0)
        call = functools.partial(original, trainer, loader, *args, **kwargs)
        try:
            return self._in_stage("evaluation", "per_device_eval_batch_size", trainer, call)
        finally:
            self._held.clear()
            self._sizes.clear()

    def _gather(self, original: Method, container: Any, results: object) -> None:
        tensors = [tensor for tensor in tensors_in(results) if not tensor.is_cpu]
        self._tracker.label(tensors, Use.PREDICTIONS)
        sizes = self._sizes.setdefault(id(container), [])
        sizes.append(sum(tensor.nbytes for tensor in tensors))
        size = max(self._skipped - max(len(sizes) - _BATCHES, 0), 0) * max(sizes)  # all are padded
        earlier = self._held.get(id(container))
        if earlier is None or container.do_nested_concat:  # Joining copies it all.
            index = torch.cuda.current_device()
            self._held[id(container)] = self._tracker.hold(index, size, Use.PREDICTIONS)
        original(container, results)
        del earlier  # The old copy is held until the new one is whole.

    def _unload(self, original: Method, container: Any) -> None:
        self._held.pop(id(container), None)
        if container.arrays is not None and is_too_large(container.arrays, self._rows):
            container.tensors = None  # NumPy would really join them
        original(container)
