"""Follows the user's rows through TRL's preparation, which may drop, shuffle and pack them."""

from typing import Any, NamedTuple

import numpy

from trainer_plugins._core.foreign import Dataset, Method
from trainer_plugins._core.frames import calling_package
from trainer_plugins._core.stand_ins import StandIn

from .arrow import stored_rows

_ORIGIN = "_trainer_plugins_origin"  # on a data set. Its copies inherit it.


class RowOrigins(NamedTuple):
    """`rows` has the user's index for each row, or is None once rows have been joined."""

    rows: "numpy.ndarray | None"
    dropped: int = 0


def origin_of(dataset: Dataset, row: Any) -> tuple[object, str]:
    """The row's number for the user, and a word for the data set if it is not the user's."""
    origin: RowOrigins | None = getattr(dataset, _ORIGIN, None)
    if origin is None or origin.rows is None:
        return row, "" if origin is None else "packed "
    return int(origin.rows[row]), ""


def dropped_from(dataset: Dataset) -> int:
    return getattr(dataset, _ORIGIN, RowOrigins(None)).dropped


def _choose(original: Method, dataset: Dataset, *args: object, **kwargs: object) -> Dataset:
    result = original(dataset, *args, **kwargs)
    if calling_package() == "trl" and len(dataset):
        rows, dropped = getattr(dataset, _ORIGIN, None) or RowOrigins(numpy.arange(len(dataset)))
        if rows is not None and len(result):
            by_stored_row = numpy.zeros(len(dataset.data), int)
            by_stored_row[stored_rows(dataset, numpy.arange(len(dataset)))] = rows
            rows = by_stored_row[stored_rows(result, numpy.arange(len(result)))]
        setattr(result, _ORIGIN, RowOrigins(rows, dropped + len(dataset) - len(result)))
    return result


def _map(original: Method, dataset: Dataset, *args: object, **kwargs: object) -> Dataset:
    result, origin = original(dataset, *args, **kwargs), getattr(dataset, _ORIGIN, None)
    if calling_package() == "trl" and len(result) != len(dataset):
        setattr(result, _ORIGIN, RowOrigins(None, origin.dropped if origin else 0))
    elif origin and len(result) == len(dataset):
        setattr(result, _ORIGIN, origin)
    return result


_DATASET = "datasets.arrow_dataset:Dataset"
STAND_INS = (
    StandIn(f"{_DATASET}.filter", _choose),
    StandIn(f"{_DATASET}.shuffle", _choose),
    StandIn(f"{_DATASET}.map", _map),
)
