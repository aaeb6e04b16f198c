"""Compares two tensors, on whichever devices they are, and says how they differ."""

from typing import Any

import torch
import torch.distributed as dist

from trainer_plugins._core.groups import is_distributed
from trainer_plugins._core.ranks import rank


def assert_aligned(
    name: str,
    actual: Any,
    expected: Any,
    rtol: float = 1e-3,
    atol: float = 1e-4,
    *,
    is_gradient: bool | None = None,
) -> None:
    """Raise `AssertionError` unless two tensors agree, on whichever devices they are.

    Floats are compared element by element, and integers exactly. Gradients, which by default are
    the tensors with "grad" in `name`, are checked by the norm of their difference relative to the
    expected norm. NaN never passes. A DTensor is gathered, so all its ranks must make the call.
    """
    is_gradient = "grad" in name.lower() if is_gradient is None else is_gradient
    if problem := difference(name, whole(actual), whole(expected), rtol, atol, is_gradient):
        raise AssertionError(f"[rank{own_rank()}] {problem}")


def own_rank() -> int:
    return dist.get_rank() if is_distributed() else rank()


def whole(value: Any) -> Any:
    """`value` as one plain tensor. None stays None."""
    if value is None:
        return None
    tensor = (value if isinstance(value, torch.Tensor) else torch.as_tensor(value)).detach()
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.to_dense() if tensor.is_sparse else tensor


def difference(
    name: str,
    actual: torch.Tensor | None,
    expected: torch.Tensor | None,
    rtol: float,
    atol: float,
    is_gradient: bool = False,
) -> str | None:
    """How the two differ, or None if they agree."""
    if actual is None or expected is None:
        missing = "actual" if actual is None else "expected"
        return None if actual is expected else f"{name} not comparable: the {missing} value is None"
    if actual.shape != expected.shape:
        return f"{name} has shape {list(actual.shape)}, expected {list(expected.shape)}"
    if actual.device != expected.device:  # on the host, since not every device has float64
        actual, expected = actual.cpu(), expected.cpu()
    dtype = torch.promote_types(actual.dtype, expected.dtype)
    if not (dtype.is_floating_point or dtype.is_complex):
        if torch.equal(actual.to(dtype), expected.to(dtype)):
            return None
        mismatches = int((actual != expected).sum())
        return f"{name} not equal: {mismatches} of {actual.numel()} elements mismatch"

    dtype = torch.promote_types(dtype, torch.float32)
    actual, expected = actual.to(dtype), expected.to(dtype)
    if is_gradient:
        # The floor is for gradients that are zero but for rounding, such as a key bias's. It is
        # far below atol, which a small gradient that is wrong by half would slip under.
        error, size = (actual - expected).norm(), expected.norm()
        is_close = bool(error.isfinite() & (error <= rtol * size.clamp(min=atol)))
    else:
        is_close = torch.allclose(actual, expected, rtol=rtol, atol=atol)
    if is_close:
        return None
    error = (actual - expected).abs()
    nans = int((actual.isnan() | expected.isnan()).sum())
    return (
        f"{name} not close: mean_abs={error.mean():.3e} max_abs={error.max():.3e} "
        f"rel_norm={error.norm() / expected.norm():.3e} (rtol={rtol}, atol={atol})"
        + (f"; {nans} NaN" if nans else "")
    )
