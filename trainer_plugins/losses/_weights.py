"""Shifts labels and weighs tokens, in padded rows and in packed ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._common import IGNORE_INDEX, shape_error

Bounds = Tensor | Sequence[int] | None


def shift_labels(labels: Tensor, cu_seq_lens: Bounds = None) -> Tensor:
    """Labels moved one place left, so that each position holds the token that it predicts.

    The last position of each row becomes -100, and so does that of each packed sample.
    """
    if labels.dim() == 0:
        raise ValueError("labels has shape []: it needs a dimension to shift along")
    shifted = torch.full_like(labels, IGNORE_INDEX)
    shifted[..., :-1] = labels[..., 1:]
    if cu_seq_lens is None:
        return shifted
    samples, _ = _sample_indices(labels, cu_seq_lens)
    shifted[..., :-1].masked_fill_(samples[:-1] != samples[1:], IGNORE_INDEX)
    return shifted


def token_weights(labels: Tensor, cu_seq_lens: Bounds = None, reduction: str = "token") -> Tensor:
    """A float32 weight for each shifted label, on the labels' device.

    With n the number of labels other than -100 in a token's sample, the weight is 1 for "token",
    1/n for "sample" and 1/sqrt(n) for "square", and 0 at -100. `cu_seq_lens` bounds the samples of
    one packed row, and may be on any device. Without it, each row is a sample.
    """
    if reduction not in ("token", "sample", "square"):
        raise ValueError(f"reduction must be 'token', 'sample' or 'square', got {reduction!r}")
    is_counted = (labels != IGNORE_INDEX).float()
    if cu_seq_lens is None:
        counts = is_counted.sum(-1, keepdim=True)
    else:
        samples, number = _sample_indices(labels, cu_seq_lens)
        counts = is_counted.new_zeros(number).index_add_(0, samples, is_counted.flatten())[samples]
    if reduction == "token":
        return is_counted
    counts = counts.clamp(min=1)
    return is_counted / (counts if reduction == "sample" else counts.sqrt())


def _sample_indices(labels: Tensor, cu_seq_lens: Tensor | Sequence[int]) -> tuple[Tensor, int]:
    """The sample of each position in a packed row, and the number of samples."""
    bounds = torch.as_tensor(cu_seq_lens)
    shapes = ("labels", list(labels.shape), "cu_seq_lens", list(bounds.shape))
    length = labels.numel()
    if bounds.dim() != 1 or len(bounds) < 2 or labels.shape not in ((length,), (1, length)):
        raise shape_error(
            *shapes, "a packed row is [length] or [1, length], with [samples + 1] bounds"
        )
    # On a device the values go unchecked, since reading them would be a sync.
    if bounds.is_cpu and (bounds[0] != 0 or bounds[-1] != length or (bounds.diff() < 0).any()):
        found = f"{bounds[0].item()} to {bounds[-1].item()}"
        raise shape_error(*shapes, f"the bounds must rise from 0 to {length}, and go from {found}")
    inner = bounds[1:-1].to(labels.device, non_blocking=not labels.is_cpu)
    positions = torch.arange(length, device=labels.device, dtype=inner.dtype)
    return torch.searchsorted(inner.contiguous(), positions, right=True), len(bounds) - 1
