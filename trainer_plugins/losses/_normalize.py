from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._common import compute_device


def _ranks(group: "dist.ProcessGroup | None") -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def total_weight(
    weights: Tensor | Iterable[Tensor], *, group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """The sum of the weights of a step's micro-batches, on all ranks. Each rank must call it."""
    sums = [
        w.sum(dtype=torch.float32) for w in ([weights] if isinstance(weights, Tensor) else weights)
    ]
    device = compute_device(sums)
    total = torch.stack([part.to(device) for part in sums]).sum() if sums else torch.zeros(())
    if _ranks(group) == 1:
        return total
    # The same backend on every rank, wherever each one's weights are.
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if set(backends.values()) != {"gloo"} and (kinds := backends.keys() - {"cpu"}) and total.is_cpu:
        total = total.to(torch.device(kind := kinds.pop(), getattr(torch, kind).current_device()))
    return _SumOverRanks.apply(total, group)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: Any) -> Tensor:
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
    return losses.sum().to(device) * _ranks(group) / torch.where(total == 0, 1, total)
