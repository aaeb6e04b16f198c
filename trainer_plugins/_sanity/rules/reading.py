"""Reads a loader's rows again. That calls the job's collator, so only `check` does it."""

import contextlib
import itertools
import random
import time
from collections.abc import Iterator, Sized
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset

from .tokens import IGNORED, Tokens, tokens_of

_SECONDS, _AT_ONCE = 20, 16


class Reading:
    """Iterates over batches. Afterwards `is_whole` says whether those were all."""

    def __init__(self, loader: Any) -> None:
        self._dataset: Any = getattr(loader, "dataset", None)
        self._collate: Any = getattr(loader, "collate_fn", None)
        can_be_read = isinstance(self._dataset, IterableDataset | Sized)
        self._is_possible = self._collate is not None and can_be_read
        self.is_whole = False

    def masker(self) -> str:
        """What has masked every label."""
        row = next(self._rows())
        labels = row.get("labels") if hasattr(row, "get") else None
        if labels is not None and all(label == IGNORED for label in labels):
            return "the data set"
        collator = getattr(self._collate, "data_collator", self._collate)
        return f"the collator {getattr(collator, '__name__', type(collator).__name__)}"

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
