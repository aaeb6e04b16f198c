"""What CUDA refuses, and where it makes the host wait."""

from collections.abc import Mapping
from typing import Any

import torch

from ._faults import refusal

Operand = tuple[str, torch.Tensor]  # the argument's name in the operator's schema, and a tensor

INDEXING = {"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"}

# A 0-dim host tensor is not a scalar to these.
_NO_SCALARS = {
    *("cat", "stack", "mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "vdot"),
    *("gather", "scatter", "scatter_add", "scatter_reduce", "take", "put", "masked_scatter"),
    *("index_select", "index_add", "index_copy", "index_reduce", "index_fill", "masked_select"),
    *("nll_loss_forward", "nll_loss2d_forward", "binary_cross_entropy"),
    *("searchsorted", "bucketize", "equal", "isin"),
}
# Arguments that may be on any device.
_ANYWHERE = {"fill": "value", "index_fill": "value", "bernoulli": "p", "_ctc_loss": "targets"}
# The host needs their result to go on: a value, or the shape of the output.
_SYNCING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}


def common_device(op: str, operands: list[Operand], written: frozenset[str]) -> torch.device | None:
    """The device that runs `op`, which is named without its overload or trailing underscore."""
    if op in INDEXING:
        operands = _without_legal_indices(op, operands)
    elif op == "masked_fill" and operands[0][1].device != operands[1][1].device:
        raise refusal(
            "expected self and mask to be on the same device, but got mask on "
            f"{operands[1][1].device} and self on {operands[0][1].device}",
            op,
            operands,
        )
    elif op in ("masked_fill", "where") and not any(t.is_cpu and t.dim() for _, t in operands):
        scalars = ("value",) if op == "masked_fill" else ("self", "other")
        if not operands[0][1].is_cpu or op == "where":  # these come from any device
            operands = [(n, t) for n, t in operands if t.dim() or n not in scalars]
    elif op == "_fused_adamw" or op == "_fused_adam":
        operands = [operand for operand in operands if operand[0] != "lr"]
    found = None
    for name, tensor in operands:
        is_scalar = tensor.is_cpu and tensor.dim() == 0 and name not in written
        if (is_scalar and op not in _NO_SCALARS) or name == _ANYWHERE.get(op):
            continue
        if found is not None and tensor.device != found:
            raise refusal(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{found} and {tensor.device}!",
                op,
                operands,
            )
        found = tensor.device
    return found


def _without_legal_indices(op: str, operands: list[Operand]) -> list[Operand]:
    device = operands[0][1].device
    strays = [
        t for name, t in operands if name == "indices" and not t.is_cpu and t.device != device
    ]
    if strays and "put" not in op:
        raise refusal(
            "indices should be either on cpu or on the same device as the indexed tensor "
            f"({device})",
            op,
            operands,
        )
    return [(n, t) for n, t in operands if n == "self" or (n == "values" and t.dim() > 0)]


def syncs(op: str, operands: list[Operand], kwargs: Mapping[str, Any]) -> bool:
    if op in INDEXING:
        masks = [
            t for n, t in operands if n == "indices" and t.dtype == torch.bool and not t.is_cpu
        ]
        last_name, last = operands[-1]
        is_masked_fill = last_name == "values" and last.is_cpu and len(operands) == 3
        return bool(masks) and not is_masked_fill
    return op in _SYNCING or (op == "repeat_interleave" and kwargs.get("output_size") is None)
