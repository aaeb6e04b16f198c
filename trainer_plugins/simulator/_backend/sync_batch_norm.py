"""Implements the kernels of `nn.SyncBatchNorm`, which only CUDA has.

torch's own code makes the collectives between them, so a rank that skips the layer still hangs.
"""

import torch
from torch import Tensor

from trainer_plugins._core.foreign import Method

from .._state import add_uncertainty


def _widened(tensor: Tensor) -> Tensor:
    """Moves the channels last, so that statistics broadcast, and leaves half precision."""
    return tensor.movedim(1, -1).to(torch.promote_types(tensor.dtype, torch.float32))


def _statistics(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    add_uncertainty("SyncBatchNorm is counted with temporaries that CUDA's kernels do not make")
    variance, mean = torch.var_mean(_widened(input).flatten(0, -2), 0, correction=0)
    return mean, (variance + eps).rsqrt()


def _join_statistics(
    input: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each row of `means` and `inverse_deviations` is one rank's."""
    total = counts.to(means.dtype).sum()
    mean = (shares := counts / total) @ means
    variance = shares @ (inverse_deviations**-2 - eps + (means - mean) ** 2)
    for running, new in ((running_mean, mean), (running_variance, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    eps: float,
) -> Tensor:
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    output = (_widened(input) - mean) * scale + (0 if bias is None else bias)
    return torch.empty_like(input).copy_(output.movedim(-1, 1))


def _sum_gradients(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    *are_needed: bool,
) -> tuple[Tensor, ...]:
    rows, centred = _widened(gradient).flatten(0, -2), _widened(input).flatten(0, -2) - mean
    total, moment, like = rows.sum(0), (rows * centred).sum(0), mean if weight is None else weight
    return total, moment, (moment * inverse_deviation).to(like), total.to(like, copy=True)


def _input_gradient(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    total: Tensor,
    moment: Tensor,
    counts: Tensor,
) -> Tensor:
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    shared = total + (_widened(input) - mean) * inverse_deviation**2 * moment
    result = (_widened(gradient) - shared / counts.sum()) * scale
    return torch.empty_like(input).copy_(result.movedim(-1, 1))


KERNELS: dict[str, Method] = {
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats_with_counts": _join_statistics,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _sum_gradients,
    "batch_norm_backward_elemt": _input_gradient,
}
