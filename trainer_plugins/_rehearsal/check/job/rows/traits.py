"""Measures what sets a batch apart. For each trait, a higher number is the more unusual."""

import dataclasses
import enum
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy
import torch

from trainer_plugins._core.torch_compat import without_modes
from trainer_plugins._sanity.rules.tokens import IGNORED

_MAX_READ = 2**24  # elements of one column, above which only its shape counts
_MAX_FIELDS = 8  # of a tuple such as (inputs, labels). A longer one is a list of rows.


class Measure(enum.IntEnum):
    """From the most telling to the least."""

    ERROR, FORM, NOT_FINITE, PLACEHOLDERS, NO_TARGET, FEWEST_ROWS = range(6)
    LONGEST, HIGHEST, LOWEST, SHORTEST, LARGEST, PADDED = range(6, 12)


_WORDS = {
    Measure.ERROR: "cannot be read",
    Measure.FORM: "has other columns or types than the rest",
    Measure.NOT_FINITE: "has a value that is not finite in {column}",
    Measure.PLACEHOLDERS: "has another count of placeholder tokens for its {column}",
    Measure.NO_TARGET: "has no target in {column}",
    Measure.FEWEST_ROWS: "is in a batch of {value}",
    **dict.fromkeys((Measure.LONGEST, Measure.SHORTEST), "has {column} of length {value}"),
    **dict.fromkeys((Measure.HIGHEST, Measure.LOWEST), "has the value {value} in {column}"),
    **dict.fromkeys((Measure.LARGEST, Measure.PADDED), "makes {value} elements of {column}"),
}


class Trait(NamedTuple):
    measure: Measure
    column: str = ""
    detail: object = None  # a dimension, or a form

    def describe(self, value: float) -> str:
        value = -value if self.measure in _NEGATED else value
        shown = f"{value:,.0f}" if float(value).is_integer() else f"{value:g}"
        return _WORDS[self.measure].format(column=self.column or "its batch", value=shown)


Traits = dict[Trait, float]
ERROR, FEWEST_ROWS = Trait(Measure.ERROR), Trait(Measure.FEWEST_ROWS)
SIZES = {Measure.ERROR, Measure.FORM, Measure.LONGEST, Measure.LARGEST, Measure.PADDED}
_NEGATED = (Measure.LOWEST, Measure.SHORTEST, Measure.FEWEST_ROWS)


def by_weight(traits: Iterable[Trait]) -> list[Trait]:
    return sorted(traits, key=lambda trait: trait.measure)


def merge(into: Traits, traits: Iterable[tuple[Trait, float]]) -> Traits:
    for trait, value in traits:
        if value > into.get(trait, -math.inf):
            into[trait] = value
    return into


def beyond(traits: Traits, known: Traits) -> Traits:
    return {trait: value for trait, value in traits.items() if value > known.get(trait, -math.inf)}


def traits_of(batch: object, placeholders: Iterable[int] = ()) -> Traits:
    """`placeholders` are the ids of the tokens that stand for a picture or a sound."""
    with without_modes():
        leaves = list(_leaves(batch, ""))
        form = frozenset((column, _kind(leaf)) for column, leaf in leaves)
        traits = {Trait(Measure.FORM, detail=form): 1.0}
        for column, leaf in leaves:
            merge(traits, _measures(column, leaf))
        return merge(traits, _placeholder_ratios(dict(leaves), placeholders))


def _leaves(value: object, column: str) -> Iterator[tuple[str, object]]:
    if dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{column}.{key}".lstrip("."))
    elif not isinstance(value, list | tuple):
        yield column, value
    elif value and set(map(type, value)) <= {int, float}:
        yield column, numpy.array([value])
    else:
        are_rows = all(isinstance(item, Mapping | str) for item in value)
        are_fields = not (column or are_rows) and len(value) <= _MAX_FIELDS
        for number, item in enumerate(value):
            yield from _leaves(item, f"item {number}" if are_fields else column)


def _kind(leaf: object) -> str:
    if isinstance(leaf, torch.Tensor | numpy.ndarray):
        return f"{leaf.dtype} in {leaf.ndim} dimensions"
    return type(leaf).__name__


def _values(leaf: object) -> "numpy.ndarray | None":
    if isinstance(leaf, torch.Tensor):
        if leaf.layout != torch.strided or leaf.is_meta or not 0 < leaf.numel() <= _MAX_READ:
            return None
        host = leaf.detach().cpu()
        leaf = (host.float() if host.dtype == torch.bfloat16 else host).numpy()
    values = numpy.asarray(leaf) if isinstance(leaf, numpy.ndarray | int | float) else None
    return values if values is not None and values.size and values.dtype.kind in "iuf" else None


def _measures(column: str, leaf: object) -> Iterator[tuple[Trait, float]]:
    shape: tuple[int, ...] = (1, len(leaf)) if isinstance(leaf, str) else ()
    if isinstance(leaf, numpy.ndarray) or (isinstance(leaf, torch.Tensor) and not leaf.is_nested):
        shape = tuple(leaf.shape)
    for dimension, size in enumerate(shape[1:], start=1):
        yield Trait(Measure.LONGEST, column, dimension), size
        yield Trait(Measure.SHORTEST, column, dimension), -size
    if shape:
        yield Trait(Measure.LARGEST, column), math.prod(shape)
    if (values := _values(leaf)) is None:
        return
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(low + high):
        yield Trait(Measure.NOT_FINITE, column), 1
    elif "mask" in column:
        if low == 0:  # attention then needs a whole mask, and so more memory
            yield Trait(Measure.PADDED, column), values.size
    elif _holds_ids_or_labels(column, values):
        if low == IGNORED:
            is_target = (values != IGNORED).reshape(len(values) if values.ndim else 1, -1)
            low = float(values.min(where=values != IGNORED, initial=max(high, 0)))
            if share := 1 - is_target.any(1).mean():
                yield Trait(Measure.NO_TARGET, column), share
        yield Trait(Measure.HIGHEST, column), high
        yield Trait(Measure.LOWEST, column), -low


def _holds_ids_or_labels(column: str, values: numpy.ndarray) -> bool:
    is_named_so = "label" in column or "target" in column or column == "item 1"
    return is_named_so or (values.dtype.kind == "i" and "position" not in column)


def _placeholder_ratios(
    leaves: dict[str, object], placeholders: Iterable[int]
) -> Iterator[tuple[Trait, float]]:
    """The tokens for each picture, which truncation or a missing picture changes."""
    if not placeholders or (ids := _values(leaves.get("input_ids"))) is None:
        return
    count = numpy.isin(ids, list(placeholders)).sum()
    tensors = {column: v for column, v in leaves.items() if isinstance(v, torch.Tensor) and v.ndim}
    media = {c: len(v) for c, v in tensors.items() if "_values" in c or "_features" in c}
    if count and not media:
        media = {"pictures": 0}
    for column, size in media.items():
        yield Trait(Measure.PLACEHOLDERS, column, "most"), count / max(size, 0.5)
        yield Trait(Measure.PLACEHOLDERS, column, "fewest"), -count / max(size, 0.5)
