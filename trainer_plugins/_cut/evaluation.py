"""Cuts a trainer's evaluation, without breaking a `compute_metrics` that knows the whole set."""

import functools
from collections.abc import Iterator, Sized
from typing import Any

from .._base.foreign import EvalPrediction, Function, Trainer
from .._base.notes import note
from .._base.patching import Patches

WHOLE_UP_TO = 64  # batches
_MAX_REPEATED_BYTES = 2**30


def evaluate_briefly(trainer: Trainer, loader: Any, batches: int, evaluate: Function) -> object:
    if trainer.compute_metrics is None or getattr(trainer.args, "batch_eval_metrics", False):
        return evaluate(FirstBatches(loader, batches))
    dataset = getattr(loader, "dataset", None)
    if not isinstance(dataset, Sized) or len(loader) <= WHOLE_UP_TO:
        return evaluate(FirstBatches(loader, max(batches, WHOLE_UP_TO)))
    with Patches() as patches:
        metrics = functools.partial(on_repeated_rows, trainer.compute_metrics, len(dataset))
        patches.set(trainer, "compute_metrics", metrics)
        return evaluate(FirstBatches(loader, batches))


def on_repeated_rows(compute_metrics: Function, rows: int, prediction: EvalPrediction) -> object:
    import numpy
    from accelerate.utils import recursively_apply

    def repeat(array: numpy.ndarray) -> numpy.ndarray:
        return numpy.resize(array, (rows, *array.shape[1:]))

    def is_array(value: object) -> bool:
        return isinstance(value, numpy.ndarray) and value.ndim > 0 and len(value) > 0

    if any(is_too_large(part, rows) for part in prediction):
        return _on_the_first_rows(compute_metrics, prediction)
    note("compute_metrics gets the first batches, repeated to the size of the evaluation set")
    for name in ("predictions", "label_ids", "inputs", "losses"):
        setattr(
            prediction,
            name,
            recursively_apply(repeat, getattr(prediction, name, None), test_type=is_array),
        )
    if hasattr(prediction, "elements"):
        parts = prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses
        prediction.elements = (*parts[:2], *(part for part in parts[2:] if part is not None))
    return compute_metrics(prediction)


def _on_the_first_rows(compute_metrics: Function, prediction: EvalPrediction) -> object:
    try:
        return compute_metrics(prediction)
    except (ValueError, IndexError, AssertionError) as error:
        note(
            f"compute_metrics is not checked: on the first batches alone it raised {error!r}. "
            "Raise --steps to give it more"
        )
        return {}


def is_too_large(part: Any, rows: int) -> bool:
    if isinstance(part, tuple | list):
        return any(is_too_large(item, rows) for item in part)
    return getattr(part, "ndim", 0) > 0 and part[:1].nbytes * rows > _MAX_REPEATED_BYTES


class FirstBatches:
    def __init__(self, loader: Any, count: int) -> None:
        self._loader, self._count = loader, count

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return min(len(self._loader), self._count)

    def __iter__(self) -> Iterator[object]:
        for number, batch in enumerate(self._loader, start=1):
            is_cut = number == self._count and not getattr(self._loader, "end_of_dataloader", False)
            if is_cut:  # batch_eval_metrics finishes on the last batch
                self._loader.end_of_dataloader, self._loader.remainder = True, 0
            yield batch
            if is_cut:
                if hasattr(self._loader, "end"):
                    self._loader.end()
                return
