"""Reads an epoch with the job's own sampler, data set and collator: by index, or as a stream."""

import collections
import copy
import functools
import itertools
import math
import os
import sys
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import DataLoader

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.frames import is_stock

from .arrow import Columns, is_in_arrow
from .survey import Survey
from .traits import ERROR, FEWEST_ROWS, Traits

Measuring = Callable[[object], Traits]
_ARROW_FROM = 1000  # rows, below which reading each is as quick
_LONGEST_WALK = 5_000_000  # batches of a sampler, on the way to its last
MAX_KEPT = 64  # batches of a stream


class Budget(NamedTuple):
    """Limits a survey. `batches` is as many as the real run reads."""

    deadline: float
    rows: float
    batches: float
    on_progress: Callable[[int], None]

    def is_spent(self, rows: int) -> bool:
        self.on_progress(rows)
        return rows >= self.rows or time.monotonic() > self.deadline


class OwnLoader(DataLoader[Any]):
    """A loader through which we read the job's data. It is never cut."""


def own_batches(dataset: Any, **options: Any) -> Iterator[Any]:
    """The loader gets a generator of its own, so that it draws none of the job's random numbers."""
    generator = torch.Generator(torch.get_default_device())
    return iter(OwnLoader(dataset, generator=generator, **options))


class IndexLists:
    """What a sampler has given for each batch, in 8 bytes a row where those are integers."""

    def __init__(self) -> None:
        self.rows: array[int] | list[object] = array("q")
        self.ends = array("q")

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, position: int) -> list[Any]:
        return list(self.rows[self.ends[position - 1] if position else 0 : self.ends[position]])

    def append(self, indices: list[Any]) -> None:
        if isinstance(self.rows, array) and not set(map(type, indices)) <= {int}:
            self.rows = list(self.rows)
        self.rows.extend(indices)
        self.ends.append(len(self.rows))


class Indexed:
    """Reads the epoch of a data set that has indices, in the order of the job's own sampler.

    `known` has the indices of the first batches, and `rest` gives those of the others. `seen`
    counts the batches that we have looked at, and `length` is the epoch's, if that is known.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        measure: Measuring,
        known: IndexLists,
        rest: Iterator[Any],
        length: int | None,
    ) -> None:
        self._loader, self._measure, self._known, self._rest = loader, measure, known, rest
        self._far: dict[int, list[Any]] = {}  # the indices of some batches past `known`
        self.length, self.seen, self.rows_seen = length, 0, 0
        self.columns: Columns | None = None

    def _extend(self, count: float) -> bool:
        """Takes indices from the sampler up to that count. Returns whether it has so many."""
        while len(self._known) < count and not self._far:
            if (indices := next(self._rest, None)) is None:
                self.length = len(self._known)
                break
            self._known.append(as_rows(self._loader, indices))
        return len(self._known) >= count

    def survey(self, survey: Survey, budget: Budget) -> None:
        reached = min(budget.batches, self.length or math.inf)
        self._ask_arrow(survey, budget, reached)
        if self.columns and self.columns.tell_all and _is_stock(self._loader.collate_fn):
            self.seen, self.rows_seen = int(reached), self._known.ends[int(reached) - 1]
            return
        for traits in self.traits(self._batches_up_to(reached), workers=os.cpu_count()):
            survey.add(self.seen, traits)
            self.seen, self.rows_seen = self.seen + 1, self._known.ends[self.seen]
            if budget.is_spent(self.rows_seen):
                break

    def _batches_up_to(self, end: float) -> Iterator[list[Any]]:
        for position in itertools.count():
            if position >= end or not self._extend(position + 1):
                return
            yield self._known[position]

    def _ask_arrow(self, survey: Survey, budget: Budget, reached: float) -> None:
        """Finds the extreme rows of a large Arrow table without reading each row in Python."""
        loader = self._loader
        if not (is_in_arrow(loader.dataset) and loader.batch_sampler is not None):
            return
        is_large = _ARROW_FROM <= len(loader.dataset) <= budget.rows  # type: ignore[arg-type]
        if is_large and reached <= _LONGEST_WALK and self._extend(reached):
            ends = numpy.array(self._known.ends[: int(reached)])
            rows = numpy.array(self._known.rows)[: ends[-1]]
            if rows.dtype.kind == "i" and rows.ndim == 1 and len(rows) >= _ARROW_FROM:
                self.columns = Columns(loader.dataset, rows, ends)
                found = self.columns.extremes(budget.deadline)
                measured = self.traits(map(self.rows_at, found))
                for position, traits in zip(found, measured, strict=True):
                    survey.add(position, traits)

    def last_position(self) -> int | None:
        is_near = self.length and self.length - len(self._known) <= _LONGEST_WALK
        return self.length - 1 if self.length and is_near else None

    def walk_to(self, positions: Iterable[int]) -> None:
        """Takes these batches' indices from the sampler and keeps no others. It works only once."""
        at = len(self._known)
        for position in sorted(p for p in positions if p >= len(self._known)):
            indices = next(itertools.islice(self._rest, position - at, None), None)
            if indices is not None:
                self._far[position] = as_rows(self._loader, indices)
            at = position + 1

    def release_the_sampler(self) -> None:
        self._rest = iter(())

    def rows_at(self, position: int) -> list[Any]:
        """Returns the batch's indices, or [] if the sampler has ended before it."""
        return self._known[position] if position < len(self._known) else self._far.get(position, [])

    def traits_by_row(self, position: int) -> list[tuple[Any, Traits]]:
        rows = self.rows_at(position)
        return list(zip(rows, self.traits([row] for row in rows), strict=True))

    def traits(self, batches: Iterable[list[Any]], workers: int | None = 1) -> Iterator[Traits]:
        sizes: collections.deque[int] = collections.deque()
        counted = (sizes.append(len(rows)) or rows for rows in batches)  # type: ignore[func-returns-value]
        measuring = functools.partial(_measured, self._loader.collate_fn, self._measure)
        reader = self.read(counted, measuring, workers)
        while True:
            try:
                traits = next(reader)
            except StopIteration:
                return
            except Exception:  # the job meets it again, since a batch with this trait is run
                traits = {ERROR: 1.0}
            yield traits | {FEWEST_ROWS: -sizes.popleft()}

    def read(
        self, batches: Iterable[list[Any]], collate: Function | None = None, workers: int | None = 1
    ) -> Iterator[Any]:
        loader, sampling = self._loader, dict[str, Any](batch_sampler=batches)
        if loader.batch_sampler is None:  # the data set makes its own batches
            sampling = {"sampler": (rows[0] for rows in batches), "batch_size": None}
        return own_batches(
            loader.dataset,
            collate_fn=collate or loader.collate_fn,
            num_workers=min(loader.num_workers, workers or 1),
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            **sampling,
        )


def as_rows(loader: DataLoader[Any], indices: Any) -> list[Any]:
    return [indices] if loader.batch_sampler is None else list(indices)


def _measured(collate: Function, measure: Measuring, rows: object) -> Traits:
    return measure(collate(rows))


def _is_stock(collate: object) -> bool:
    """Whether it does nothing for one row that the row's numbers would not show."""
    inner = getattr(collate, "data_collator", collate)
    return is_stock(collate) and is_stock(inner)


class Kept(NamedTuple):
    """A stream's batch, or the error in its place. With workers, its `rows` are not known."""

    batch: object
    first_row: int
    size: int
    rows: list[object]


class Stream:
    """Reads the epoch of an `IterableDataset`, through the job's own iterator.

    A stream cannot be read twice, so we keep each batch that sets a record, and the last one.
    `read` gives the job's next batch.
    """

    columns = None

    def __init__(
        self, loader: DataLoader[Any], measure: Measuring, read: Callable[[], object]
    ) -> None:
        self._loader, self._measure, self._collate = loader, measure, loader.collate_fn
        self._rows: list[object] = []
        self._read = read
        self.kept: dict[int, Kept] = {}
        self._last: Kept | None = None
        self.length: int | None = None
        self.seen = self.rows_seen = 0

    def collate(self, rows: Any) -> object:
        """Calls the job's collator, and keeps the rows that it got."""
        self._rows = [rows] if self._loader.batch_sampler is None else copy.copy(rows)
        return self._collate(rows)

    def take(self) -> tuple[Kept, Traits]:
        """The next batch. Raises StopIteration at the end."""
        self._rows = []
        try:
            batch: object = self._read()
            traits = self._measure(batch)
        except StopIteration:
            self.length = self.seen
            raise
        except Exception as error:  # raised to the job in the batch's place
            batch, traits = error, {ERROR: 1.0}
        size = len(self._rows) or _first_size(batch, self._loader) or 1
        kept = Kept(batch, self.rows_seen, size, self._rows)
        self.seen, self.rows_seen = self.seen + 1, self.rows_seen + size
        return kept, traits | {FEWEST_ROWS: -size}

    def survey(self, survey: Survey, budget: Budget) -> None:
        while self.seen < budget.batches and not budget.is_spent(self.rows_seen):
            try:
                kept, traits = self.take()
            except StopIteration:
                return
            self._last = kept
            if survey.add(self.seen - 1, traits):
                self.kept[self.seen - 1] = kept
            if len(self.kept) > 2 * MAX_KEPT:
                self.kept = {p: self.kept[p] for p in survey.holders & self.kept.keys()}
            if ERROR in traits and not kept.rows:  # a generator that has raised is at its end
                return

    def at(self, position: int) -> Kept | None:
        return self.kept.get(position, self._last if position == self.seen - 1 else None)

    def last_position(self) -> int | None:
        return self.length - 1 if self.length else None

    def rows_at(self, position: int) -> list[Any]:
        kept = self.at(position)
        return list(range(kept.first_row, kept.first_row + kept.size)) if kept else []

    def traits_by_row(self, position: int) -> list[tuple[Any, Traits]]:
        kept = self.at(position)
        if kept is None or self._loader.batch_sampler is None:
            return []
        return [(number, self._alone(row)) for number, row in enumerate(kept.rows, kept.first_row)]

    def _alone(self, row: object) -> Traits:
        try:
            return self._measure(self._collate([row]))
        except Exception:  # the batch's own error is the one that is reported
            return {ERROR: 1.0}


def _first_size(batch: object, loader: DataLoader[Any]) -> int | None:
    """Returns a batch's rows, going by the length of its first part."""
    first: Any = batch
    if isinstance(batch, Mapping | list | tuple):
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch), None)
    has_rows = isinstance(first, Sized) and getattr(first, "shape", None) != ()
    return loader.batch_size and min(len(first) if has_rows else sys.maxsize, loader.batch_size)
