"""Reads a loader's rows again, through its collator, and leaves the random streams as they were."""

import contextlib
import itertools
import random
import time
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

_SECONDS, _AT_ONCE = 20, 16


class Tokens(NamedTuple):
    """The columns of a batch for a language model, on the host. `labels` is as long as `ids`."""

    ids: Tensor | None
    labels: Tensor
    mask: Tensor | None


def tokens_of(batch: object) -> Tokens | None:
    if isinstance(batch, list | tuple) and len(batch) == 2:
        batch = dict(zip(("input_ids", "labels"), batch, strict=True))
    if not isinstance(batch, Mapping) or "shift_labels" in batch:
        return None
    labels = batch.get("labels")
    if not (isinstance(labels, Tensor) and labels.dim() == 2 and labels.dtype == torch.int64):
        return None

    def beside(name: str) -> Tensor | None:
        column = batch.get(name)
        return column.cpu() if isinstance(column, Tensor) and column.shape == labels.shape else None

    return Tokens(beside("input_ids"), labels.cpu(), beside("attention_mask"))


class Reading:
    """Iterates over batches. Afterwards `is_whole` says whether `rows` were all that there are."""

    def __init__(self, loader: Any, *, may_restart_a_stream: bool) -> None:
        self._dataset: Any = getattr(loader, "dataset", None)
        self._collate: Any = getattr(loader, "collate_fn", None)
        is_stream = isinstance(self._dataset, IterableDataset)
        self._is_possible = self._collate is not None and (
            may_restart_a_stream if is_stream else isinstance(self._dataset, Sized)
        )
        self.rows, self.is_whole = 0, False

    def _rows(self) -> Iterator[object]:
        if isinstance(self._dataset, IterableDataset):
            return iter(self._dataset)
        return map(self._dataset.__getitem__, range(len(self._dataset)))

    def __iter__(self) -> Iterator[Tokens | None]:
        if not self._is_possible:
            return
        deadline, rows = time.monotonic() + _SECONDS, self._rows()
        while time.monotonic() < deadline:
            with _same_random_state():
                try:
                    some = list(itertools.islice(rows, _AT_ONCE))
                    tokens = tokens_of(self._collate(some)) if some else None
                except Exception:  # such rows prove nothing here, and are the run's own to meet
                    return
            if not some:
                self.is_whole = True
                return
            self.rows += len(some)
            yield tokens


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])
