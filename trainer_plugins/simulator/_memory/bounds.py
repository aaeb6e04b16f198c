"""Checks the range of indices, which keep their values where the indexed tensor has none."""

from typing import Any

from torch import Tensor

from .blanks import is_blank


def check_indices(operator: str, args: Any) -> None:
    """Raises what the CPU's kernel would."""
    if operator in ("nll_loss_forward", "nll_loss2d_forward") and not is_blank(args[1]):
        scores, targets, ignored = args[0], args[1], args[4]
        if wrong := _outside(targets[targets != ignored], scores.shape[min(scores.dim() - 1, 1)]):
            raise IndexError(f"Target {wrong[0]} is out of bounds.")
    elif operator in ("index_select", "gather") and args[0].dim() and not is_blank(args[2]):
        values, dim, indices = args[:3]
        if wrong := _outside(indices, size := values.shape[dim]):
            if operator == "index_select":
                raise IndexError("index out of range in self")
            raise RuntimeError(
                f"index {wrong[0]} is out of bounds for dimension {dim} with size {size}"
            )


def _outside(indices: Tensor, size: int) -> list[int]:
    return indices[(indices < 0) | (indices >= size)][:1].tolist()
