"""Multiplies log-probabilities by weights that may be on another device."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from ._common import compute_device, shape_error


@overload
def elementwise_loss(logps: Tensor, weights: Tensor) -> Tensor: ...
@overload
def elementwise_loss(
    logps: Tensor, weights: Sequence[Tensor | Sequence[float]]
) -> list[Tensor]: ...
def elementwise_loss(
    logps: Tensor, weights: Tensor | Sequence[Tensor | Sequence[float]]
) -> Tensor | list[Tensor]:
    """`-logps * weights`, on the accelerator if either is there.

    `weights` is a tensor that expands to the shape of `logps`, or a list with the weights of each
    row of a padded `[batch, length]` tensor. Then each row is cut to its weights' length, and a
    list comes back. A whole batch costs one transfer.
    """
    if not isinstance(weights, Tensor):
        return _ragged(logps, weights)
    # One weight a row, as [batch], would silently line up with the columns of a square batch.
    is_aligned = weights.dim() == logps.dim() and all(
        size in (1, full) for size, full in zip(weights.shape, logps.shape, strict=True)
    )
    if weights.dim() and not is_aligned:
        rule = "they need the same dimensions, each equal or 1 in weights"
        raise shape_error("logps", list(logps.shape), "weights", list(weights.shape), rule)
    device = compute_device((logps, weights))
    return -logps.to(device) * weights.to(device)


def _ragged(logps: Tensor, weights: Sequence[Tensor | Sequence[float]]) -> list[Tensor]:
    rows = [torch.as_tensor(row) for row in weights]
    if logps.dim() != 2 or len(rows) != len(logps):
        rule = "logps must be [batch, length], with one entry in weights for each row"
        raise shape_error("logps", list(logps.shape), "weights", f"[{len(rows)}, ...]", rule)
    for index, row in enumerate(rows):
        if row.dim() != 1 or len(row) > logps.shape[1]:
            rule = "each entry must be 1-dimensional, and no longer than a row"
            raise shape_error(
                "logps", list(logps.shape), f"weights[{index}]", list(row.shape), rule
            )

    device = compute_device((logps, *rows))
    for source in {row.device for row in rows} - {device}:
        indices = [index for index, row in enumerate(rows) if row.device == source]
        joined = torch.cat([rows[index] for index in indices]).to(device)
        for index, part in zip(indices, joined.split([len(rows[i]) for i in indices]), strict=True):
            rows[index] = part.to(rows[index].dtype)
    return [-values[: len(row)] * row for values, row in zip(logps.to(device), rows, strict=True)]
