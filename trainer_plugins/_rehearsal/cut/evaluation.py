"""Cuts a trainer's evaluation, and gives all that reads its results a row for each of the set's."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sized
from typing import Any

from trainer_plugins._core.foreign import EvalPrediction, Function, Trainer, TrainingArguments
from trainer_plugins._core.notes import detail
from trainer_plugins._core.patching import Patches

WHOLE_UP_TO = 64  # batches
_MAX_REPEATED_BYTES = 2**30


def evaluate_briefly(
    trainer: Trainer, loader: Any, evaluate: Function, on_error: Callable[[Exception], None]
) -> object:
    """`loader` has been cut. `on_error` hears of a metric that fails on so few rows."""
    dataset = getattr(loader, "dataset", None)
    rows = len(dataset) if isinstance(dataset, Sized) else 0
    if rows and trainer.args.dataloader_drop_last:
        rows -= rows % (getattr(loader, "total_batch_size", None) or 1)
    by_batch = not getattr(trainer.args, "eval_do_concat_batches", True)
    with Patches() as patches:
        if trainer.compute_metrics and not getattr(trainer.args, "batch_eval_metrics", False):
            compute, size = trainer.compute_metrics, 0 if by_batch else rows
            metrics = functools.partial(_metrics, trainer, compute, on_error, size)
            patches.set(trainer, "compute_metrics", metrics)
        output: Any = evaluate(loader)
    predictions, labels, *rest = output
    fill = functools.partial(_with_batches, len(loader)) if by_batch and rows else _with_rows
    return type(output)(fill(predictions, rows), fill(labels, rows), *rest)


def _metrics(
    trainer: Trainer,
    compute: Function,
    on_error: Callable[[Exception], None],
    rows: int,
    prediction: EvalPrediction,
) -> object:
    parts = {name: part for name, part in vars(prediction).items() if name != "elements"}
    parts = {name: part for name, part in parts.items() if part is not None}
    if not rows or all(len(array) == rows for array in _arrays_in(list(parts.values()))):
        return compute(prediction)
    if not is_too_large(list(parts.values()), rows):
        detail(
            "compute_metrics gets the batches that ran, repeated to the size of the evaluation set"
        )
        return compute(type(prediction)(**{n: _with_rows(p, rows) for n, p in parts.items()}))
    if is_too_large(list(parts.values()), len(next(_arrays_in(list(parts.values()))))):
        prediction = type(prediction)(**{n: _with_rows(p, 1) for n, p in parts.items()})
    try:
        return compute(prediction)
    except (ValueError, IndexError, AssertionError) as error:
        on_error(error)
        best = (trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
        return {} if best == "loss" else {best: 0.0}


def _arrays_in(part: Any) -> Iterator[Any]:
    if isinstance(part, dict | tuple | list):
        for item in part.values() if isinstance(part, dict) else part:
            yield from _arrays_in(item)
    elif getattr(part, "ndim", 0) and len(part):
        yield part


def is_too_large(part: object, rows: int) -> bool:
    return any(array[:1].nbytes * rows > _MAX_REPEATED_BYTES for array in _arrays_in(part))


def _with_rows(part: Any, rows: int) -> Any:
    """Repeats an array to that many rows. A huge one repeats its first row, and takes no memory."""
    import numpy

    if isinstance(part, dict):
        return {name: _with_rows(item, rows) for name, item in part.items()}
    if isinstance(part, tuple | list):
        return type(part)(_with_rows(item, rows) for item in part)
    if not (rows and getattr(part, "ndim", 0) and len(part)) or len(part) == rows:
        return part
    shape = (rows, *part.shape[1:])
    if is_too_large(part, rows):
        return numpy.broadcast_to(part[:1], shape)
    return numpy.resize(part[:rows], shape)


def _with_batches(count: int, batches: list[object] | None, rows: int) -> object:
    return batches and list(itertools.islice(itertools.cycle(batches), max(count, len(batches))))


class FirstBatches:
    """Wraps an evaluation's loader, and ends it after `count` batches."""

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


def evaluation_strategy(args: TrainingArguments) -> str:
    """Older versions of transformers have it under its longer name."""
    strategy: str = getattr(args, "eval_strategy", None) or args.evaluation_strategy
    return strategy
