"""Normalises a loss over all micro-batches of a step, and over all ranks."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer_plugins._core.groups import backends, world_size

from ._common import compute_device


def total_weight(
    weights: Tensor | Iterable[Tensor], *, group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """The sum of the weights of a step's micro-batches, on all ranks. Each rank must call it."""
    parts = [weights] if isinstance(weights, Tensor) else weights
    sums = [part.sum(dtype=torch.float32) for part in parts]
    device = compute_device(sums)
    total = torch.stack([part.to(device) for part in sums]).sum() if sums else torch.zeros(())
    if world_size(group) == 1:
        return total
    # The same backend on every rank, wherever each one's weights are.
    by_type = backends(group)
    if set(by_type.values()) != {"gloo"} and (kinds := by_type.keys() - {"cpu"}) and total.is_cpu:
        total = total.to(torch.device(kind := kinds.pop(), getattr(torch, kind).current_device()))
    return _SumOverRanks.apply(total, group)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
        ctx.group, total = group, value.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None


def normalize_loss(
    losses: Tensor, total: Tensor, *, group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """One micro-batch's share of the step's loss, from its weighted losses and `total_weight`.

    Add the shares up, without dividing by their number. They are scaled by the number of ranks,
    since DDP and FSDP average gradients. A step with no weight gives 0.
    """
    if total.numel() != 1:
        raise ValueError(
            f"losses has shape {list(losses.shape)} and total has shape {list(total.shape)}: "
            "total must be one number, from total_weight()"
        )
    device = compute_device((losses, total))
    total = total.to(device).reshape(())
    return losses.sum().to(device) * world_size(group) / torch.where(total == 0, 1, total)
