"""Asks the columns of a `datasets.Dataset` for its extremes, with no Python call for each row."""

import time
from collections.abc import Iterator
from typing import Any

import numpy
from numpy import ndarray

from trainer_plugins._core.foreign import Dataset
from trainer_plugins._core.upstream import ROW_INDICES
from trainer_plugins._sanity.rules.tokens import IGNORED

from .traits import ERROR, Measure, Trait

_CHUNK = 2**13  # rows
_RUNNERS_UP = 3  # for each trait, since the collator may cut away what makes the first stand out
_UNREACHED = -1


def is_in_arrow(dataset: Dataset) -> bool:
    is_a_table = type(dataset).__module__ == "datasets.arrow_dataset"
    return is_a_table and dataset.format["type"] != "custom"


def stored_rows(dataset: Dataset, rows: ndarray) -> ndarray:
    """Returns where those rows are in the table, which a shuffle or a filter does not reorder."""
    mapping = getattr(dataset, ROW_INDICES)
    return rows if mapping is None else mapping.column(0).to_numpy()[rows]


class Columns:
    """Measures all rows of an Arrow table with NumPy, a chunk at a time.

    `rows` has the rows that the job reaches, in its order, and `ends` says where each batch ends.
    """

    def __init__(self, dataset: Dataset, rows: ndarray, ends: ndarray) -> None:
        shown = dataset.format["columns"] or dataset.column_names
        self._table, self._batches = dataset.data.table.select(shown), len(ends)
        self._rows, self._ends = rows, ends
        stored = stored_rows(dataset, rows)
        # For each stored row: its first place in `rows`.
        self._places = numpy.full(len(self._table), _UNREACHED, numpy.int32)
        self._places[stored[::-1]] = numpy.arange(len(rows), dtype=numpy.int32)[::-1]
        self.tell_all = all(_is_numeric(field.type) for field in self._table.schema)

    def _chunks(self) -> Iterator[tuple[ndarray, dict[Trait, ndarray]]]:
        start = 0
        for chunk in self._table.to_batches(_CHUNK):
            places, start = self._places[start : start + len(chunk)], start + len(chunk)
            if (is_reached := places != _UNREACHED).any():
                measures = dict(_measures_of_all(chunk))
                yield places[is_reached], {t: values[is_reached] for t, values in measures.items()}

    def _positions(self, places: ndarray) -> ndarray:
        return numpy.searchsorted(self._ends, places, side="right")

    def extremes(self, deadline: float) -> list[int]:
        """Returns the positions of the batches that hold the most extreme rows."""
        best: dict[Trait, list[tuple[float, int]]] = {}
        totals = numpy.zeros(self._batches)  # of the lengths, which a batch with no padding has
        for places, measures in self._chunks():
            for trait, values in measures.items():
                top = numpy.lexsort((places, -values))[:_RUNNERS_UP]
                found = zip(-values[top], places[top], strict=True)
                best[trait] = sorted([*best.get(trait, ()), *found])[:_RUNNERS_UP]
                if trait.measure is Measure.LONGEST:
                    numpy.add.at(totals, self._positions(places), values)
            if time.monotonic() > deadline:
                self.tell_all = False
                break
        places = numpy.array([place for top in best.values() for _, place in top], int)
        return sorted({*self._positions(places).tolist(), int(totals.argmax())})

    def rows_from(self, trait: Trait, least: float) -> tuple[int, int, int] | None:
        """Returns the first row with at least that value, its batch's position, and their count."""
        parts = [places[of[trait] >= least] for places, of in self._chunks() if trait in of]
        if not (parts and len(places := numpy.concatenate(parts))):
            return None
        return int(self._rows[places.min()]), int(self._positions(places.min())), len(places)


def _is_list(kind: Any) -> bool:
    return "list" in type(kind).__name__.lower()


def _is_numeric(kind: Any) -> bool:
    from pyarrow import types

    if _is_list(kind):
        return _is_numeric(kind.value_type)
    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)


def _measures_of_all(chunk: Any) -> Iterator[tuple[Trait, ndarray]]:
    first_lengths = None
    for column, array in zip(chunk.schema.names, chunk.columns, strict=True):
        for trait, values in _measures(column, array):
            yield trait, values.astype(float)
            if trait.measure is Measure.LONGEST and trait.detail == 1:
                first_lengths = values if first_lengths is None else first_lengths
                is_uneven = (values != first_lengths).astype(float)
                yield ERROR._replace(column=column, detail="uneven"), is_uneven


def _measures(column: str, array: Any) -> Iterator[tuple[Trait, ndarray]]:
    from pyarrow import compute, types

    yield ERROR._replace(column=column), array.is_null().to_numpy(zero_copy_only=False)
    bounds, dimension = numpy.arange(len(array) + 1), 0  # of each row, in `array`
    if types.is_string(array.type) or types.is_large_string(array.type):
        yield from _lengths(column, 1, compute.binary_length(array).fill_null(0).to_numpy(), bounds)
    while _is_list(array.type):
        lengths = compute.list_value_length(array).fill_null(0).to_numpy()
        yield from _lengths(column, dimension := dimension + 1, lengths, bounds)
        bounds, array = numpy.append(0, lengths.cumsum())[bounds], array.flatten()
    if not _is_numeric(array.type) or types.is_boolean(array.type) or not len(array):
        return
    values = array.to_numpy(zero_copy_only=False)  # with NaN for a missing one
    yield Trait(Measure.HIGHEST, column), (highest := _most(values, bounds))
    yield Trait(Measure.NO_TARGET, column), highest == IGNORED
    lowest = -_most(numpy.where(values == IGNORED, 0, values), bounds, numpy.minimum)
    yield Trait(Measure.LOWEST, column), lowest
    yield Trait(Measure.NOT_FINITE, column), ~numpy.isfinite(highest + lowest)


def _lengths(
    column: str, dimension: int, lengths: ndarray, bounds: ndarray
) -> Iterator[tuple[Trait, ndarray]]:
    yield Trait(Measure.LONGEST, column, dimension), _most(lengths, bounds)
    yield Trait(Measure.SHORTEST, column, dimension), -_most(lengths, bounds, numpy.minimum)


def _most(values: ndarray, bounds: ndarray, extreme: numpy.ufunc = numpy.maximum) -> ndarray:
    """Returns each row's extreme value. An empty row gets 0."""
    result, is_filled = numpy.zeros(len(bounds) - 1), bounds[1:] > bounds[:-1]
    if is_filled.any():
        result[is_filled] = extreme.reduceat(values, bounds[:-1][is_filled])
    return result
