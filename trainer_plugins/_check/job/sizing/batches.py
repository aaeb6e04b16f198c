"""Puts a dataset's longest rows into the first batches, since the peak comes with them."""

import heapq
import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterator, Mapping

from torch.utils.data import BatchSampler, IterableDataset

from ...._base.foreign import Dataset
from ...._base.stand_ins import StandIn
from ...._base.upstream import LOADER_DATASET, LOADER_SAMPLER, NEXT_INDICES

_SECONDS = 10  # for reading one dataset's rows


class LongestRows:
    """`on_batch` gets each batch's size. `summary` says how far the lengths can be trusted."""

    def __init__(self, on_batch: Callable[[int], None]) -> None:
        self._on_batch, self._limits = on_batch, dict[str, None]()
        self._longest: dict[int, tuple[Dataset, list[int]]] = {}  # by id, with the dataset
        self._turns: weakref.WeakKeyDictionary[object, Iterator[int]] = weakref.WeakKeyDictionary()

    @property
    def summary(self) -> str:
        if self._limits or not self._longest:
            reason = " and ".join(self._limits) or "no DataLoader made them"
            return f"Later batches may be longer: {reason}."
        return "They include the dataset's longest rows."

    def stand_ins(self) -> list[StandIn]:
        return [StandIn(NEXT_INDICES, self._next_indices)]

    def _next_indices(self, original: Callable[[object], object], iterator: object) -> object:
        indices, dataset = original(iterator), getattr(iterator, LOADER_DATASET)
        if not isinstance(indices, list):
            self._limits["the dataset makes its own batches"] = None
            return indices
        self._on_batch(len(indices))
        sampler = getattr(iterator, LOADER_SAMPLER)
        while hasattr(sampler, "batch_sampler"):  # accelerate's wrappers
            sampler = sampler.batch_sampler
        if isinstance(dataset, IterableDataset):
            self._limits["a stream's longest row is not known"] = None
        elif type(sampler) is not BatchSampler or not hasattr(dataset, "__len__"):
            self._limits["the batch sampler has rules of its own"] = None
        elif longest := self._longest_in(dataset, len(indices)):
            # One long row pads the others, and needs a mask. Long rows alone have the most tokens.
            count = (
                1 if next(self._turns.setdefault(iterator, itertools.count())) % 2 else len(indices)
            )
            return [*longest[:count], *indices[min(count, len(longest)) :]]
        return indices

    def _longest_in(self, dataset: Dataset, count: int) -> list[int]:
        """Empty if all rows are as long."""
        if id(dataset) not in self._longest:
            sizes = _sizes_in_arrow(dataset) or self._sizes_of_rows(dataset)
            is_ragged = min(sizes) != max(sizes)
            rows = heapq.nlargest(count, range(len(sizes)), key=sizes.__getitem__)
            self._longest[id(dataset)] = dataset, rows if is_ragged else []
        return self._longest[id(dataset)][1]

    def _sizes_of_rows(self, dataset: Dataset) -> list[int]:
        sizes, deadline = [], time.monotonic() + _SECONDS
        for index in range(len(dataset)):
            sizes.append(_size(dataset[index]))
            if time.monotonic() > deadline:
                self._limits[f"only {len(sizes):,} of {len(dataset):,} rows were read"] = None
                break
        return sizes


def _sizes_in_arrow(dataset: Dataset) -> list[int] | None:
    """The tokens in each row of a tokenised `datasets.Dataset`, without a Python loop."""
    if not hasattr(dataset, "with_format") or dataset.format["type"] == "custom":
        return None
    from pyarrow import compute

    schema = dataset.data.schema
    names = [name for name in dataset.column_names if name.endswith(("_ids", "labels"))]
    names = [name for name in names if hasattr(schema.field(name).type, "value_type")]
    if not names:
        return None
    sizes: list[int] = []
    for part in dataset.select_columns(names).with_format("arrow").iter(2**16):
        lengths = [compute.list_value_length(part[name]).fill_null(0).to_numpy() for name in names]
        sizes += sum(lengths[1:], lengths[0]).tolist()
    return sizes


def _size(row: object) -> int:
    """Elements, counting a word-sized piece of text as one."""
    if isinstance(row, str):
        return len(row) // 4
    if hasattr(row, "shape"):
        return math.prod(row.shape)
    items = list(row.values()) if isinstance(row, Mapping) else row
    if not isinstance(items, list | tuple):
        return 1
    return len(items) if set(map(type, items)) <= {int, float} else sum(map(_size, items))
