"""Reads the token columns of a language model's batch, and counts rows with no target."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

IGNORED = -100  # the label of a position that is no target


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


class AllRows(Protocol):
    """Reads a loader's rows again, in batches. Afterwards `is_whole` says if those were all."""

    is_whole: bool

    def __iter__(self) -> Iterator[Tokens | None]: ...

    def masker(self) -> str:
        """Names the part of the job that has masked every label."""


@dataclasses.dataclass
class RowCount:
    """Counts the rows with and without a target. `is_whole` says that no row was left out."""

    rows: int = 0
    empty_rows: int = 0  # with no target
    lengths: set[int] = dataclasses.field(default_factory=set)
    has_an_end: bool = False  # whether the end token is a target in any row
    is_whole: bool = True

    def add(self, tokens: Tokens | None, end: object) -> None:
        if tokens is None:  # A batch of another kind may have targets that we cannot see.
            self.is_whole = False
            return
        labels, mask = tokens.labels, tokens.mask
        self.rows += len(labels)
        self.empty_rows += int((labels == IGNORED).all(1).sum())
        self.lengths.update([labels.shape[1]] if mask is None else mask.sum(1).tolist())
        self.has_an_end |= isinstance(end, int) and bool((labels == end).any())
