"""Reads all rows of a loader in their stored order, for the rules about labels."""

import contextlib
import operator
import random
import time
from collections.abc import Iterator, Sized
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset

from trainer_plugins._sanity.rules.tokens import IGNORED, Tokens, tokens_of

from .sources import own_batches

_SECONDS, _AT_ONCE = 20, 16


class Rereading:
    """Iterates over the rows in small batches, for 20 s at most. It implements `AllRows`."""

    def __init__(self, loader: Any) -> None:
        self._dataset: Any = getattr(loader, "dataset", None)
        self._collate: Any = getattr(loader, "collate_fn", None)
        can_be_read = isinstance(self._dataset, IterableDataset | Sized)
        self._is_possible = self._collate is not None and can_be_read
        self.is_whole = False

    def masker(self) -> str:
        row = next(own_batches(self._dataset, batch_size=1, collate_fn=operator.itemgetter(0)))
        labels = row.get("labels") if hasattr(row, "get") else None
        if labels is not None and all(label == IGNORED for label in labels):
            return "the data set"
        collator = getattr(self._collate, "data_collator", self._collate)
        return f"the collator {getattr(collator, '__name__', type(collator).__name__)}"

    def __iter__(self) -> Iterator[Tokens | None]:
        if not self._is_possible:
            return
        deadline = time.monotonic() + _SECONDS
        batches = own_batches(self._dataset, batch_size=_AT_ONCE, collate_fn=self._collate)
        while time.monotonic() < deadline:
            with _same_random_state():
                try:
                    tokens = tokens_of(next(batches))
                except Exception as error:
                    # A row that fails proves nothing here, since the run meets it.
                    self.is_whole = isinstance(error, StopIteration)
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
