"""Computes the labels' log-probabilities in chunks, with no float32 copy of all logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._common import IGNORE_INDEX, compute_device, shape_error

_CHUNK_ELEMENTS = 2**24  # 64 MiB in float32


def token_logps(logits: Tensor, labels: Tensor) -> Tensor:
    """Each label's log-probability in float32 (float64 stays), and 0 where the label is -100.

    `labels` are shifted already; see `shift_labels`. The work goes in chunks, so no float32 copy
    of the whole `[..., vocabulary]` tensor is made.
    """
    if logits.dim() == 0 or logits.shape[:-1] != labels.shape:
        rule = "labels must have the shape of logits without the last dimension"
        raise shape_error("logits", list(logits.shape), "labels", list(labels.shape), rule)
    if labels.is_floating_point():
        raise TypeError(f"labels must be token ids, got {labels.dtype}")
    # The logits are far larger than anything else, so the rest comes to them.
    logps = _LabelLogps.apply(
        torch.atleast_2d(logits), torch.atleast_1d(labels).to(logits.device).long()
    )
    return logps.view(labels.shape).to(compute_device((logits, labels)))


def _chunks(logits: Tensor, *per_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of a few positions at a time. Unlike a reshape, that never copies sliced logits."""
    per_position = logits.numel() // max(logits.shape[-2], 1)
    size = max(_CHUNK_ELEMENTS // max(per_position, 1), 1)
    return zip(*(tensor.split(size, dim=-2) for tensor in (logits, *per_token)), strict=True)


class _LabelLogps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        is_ignored = (labels == IGNORE_INDEX).unsqueeze(-1)
        targets = labels.unsqueeze(-1).masked_fill(is_ignored, 0)
        parts = [
            chunk.log_softmax(-1, dtype=dtype).gather(-1, ids)
            for chunk, ids in _chunks(logits, targets)
        ]
        ctx.save_for_backward(logits, targets, is_ignored)
        return torch.cat(parts, dim=-2).masked_fill(is_ignored, 0).squeeze(-1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        logits, targets, is_ignored = ctx.saved_tensors
        result = torch.empty_like(logits)
        for chunk, ids, ignored, scale, out in _chunks(
            logits, targets, is_ignored, gradient.unsqueeze(-1), result
        ):
            part = chunk.softmax(-1, dtype=scale.dtype).mul_(-scale).scatter_add_(-1, ids, scale)
            out.copy_(part.masked_fill_(ignored, 0))
        return result, None
