"""Refuses what CUDA refuses, as `tools/sweep` recorded it, and knows where CUDA would sync."""

import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from trainer_plugins._core.findings.finding import Kind

from ._faults import refusal
from ._state import device_of, machine

Operand = tuple[str, torch.Tensor]  # the argument's name in the operator's schema, and a tensor
Arguments = Iterable[tuple[str, Any]]  # each with its name in the schema

INDEXING = {"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"}

FILE = Path(__file__).with_suffix(".json")
# Where one operand may be while the rest are on a device, and the reverse.
HOST, OTHER_DEVICE, ONLY_ONE_ON_A_DEVICE = "host", "other device", "only one on a device"
# Arguments that may be on any device, of operators that hollow CUDA cannot be asked about.
_ANYWHERE = {"_ctc_loss": "targets", "bernoulli": "p", "_fused_adam": "lr", "_fused_adamw": "lr"}
_ONLY_ON_THE_HOST = {"histogram", "_histogramdd_bin_edges", "_upsample_lanczos2d_aa"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"
# The host needs their result to go on: a value, or the shape of the output.
_SYNCING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}


@functools.cache
def _recording() -> Any:
    return json.loads(FILE.read_bytes())


def label(name: str, tensor: torch.Tensor) -> str:
    return name if tensor.dim() else f"{name}()"


def common_device(op: str, operands: list[Operand], written: frozenset[str]) -> torch.device | None:
    """The device that runs `op`, which is named without its overload or trailing underscore."""
    devices = {device_of(tensor) for _, tensor in operands}
    if len(devices) < 2:
        return next(iter(devices), None)
    if op == "masked_fill" and operands[0][1].device != operands[1][1].device:
        raise refusal(
            "expected self and mask to be on the same device, but got mask on "
            f"{operands[1][1].device} and self on {operands[0][1].device}",
            op,
            operands,
        )
    checked = _checked_indexing(op, operands) if op in INDEXING else _checked(op, operands, written)
    found = list(dict.fromkeys(tensor.device for _, tensor in checked))
    if len(found) > 1:
        raise refusal(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{found[0]} and {found[1]}!",
            op,
            operands,
        )
    return found[0] if found else next(t.device for _, t in operands if not t.is_cpu)


def _checked(op: str, operands: list[Operand], written: frozenset[str]) -> list[Operand]:
    """The operands whose device matters."""
    recorded = _recording()["places"].get(op, {})

    def may_stray(name: str, tensor: torch.Tensor, from_device: str) -> bool:
        if name in written:
            return False
        places = recorded.get(label(name, tensor), () if tensor.dim() else (HOST,))
        return (HOST if tensor.is_cpu else from_device) in places or name == _ANYWHERE.get(op)

    for from_device in (OTHER_DEVICE, ONLY_ONE_ON_A_DEVICE):
        checked = [operand for operand in operands if not may_stray(*operand, from_device)]
        if not checked or not all(tensor.is_cpu for _, tensor in checked):
            break
    return checked


def dtype_signature(operands: list[Operand], outputs: frozenset[str], args: Arguments) -> str:
    """The inputs' dtypes, and the reduction that chooses a kernel, such as "amax"."""
    inputs = (f"{name}:{str(t.dtype)[6:]}" for name, t in operands if name not in outputs)
    return " ".join(dict.fromkeys([*inputs, *(arg for name, arg in args if name == "reduce")]))


def result_dtypes(
    op: str, operands: list[Operand], outputs: frozenset[str], args: Arguments
) -> list[torch.dtype] | None:
    """Raises if CUDA lacks the kernel. Returns its results' dtypes if the CPU would differ."""
    if op == _UNSCALE and machine.has_left_out_fsdp:  # which unscales copies of its own
        return None
    if op in _ONLY_ON_THE_HOST:
        message = f"Could not run 'aten::{op}' with arguments from the 'CUDA' backend"
        fix = "CUDA has no kernel for it: bring the tensors to the host first, with .cpu()"
        raise refusal(
            message, op, operands, kind=Kind.HOST, fix=fix, error_type=NotImplementedError
        )
    answers = _recording()["dtypes"].get(op)
    answer = answers and answers.get(dtype_signature(operands, outputs, args))
    if isinstance(answer, str):
        fix = "cast the operands to one dtype, or run the line under torch.autocast"
        if op == _UNSCALE:
            fix = (
                "the cause is trainable weights in bfloat16 under fp16's gradient scaler. Use "
                "bf16, or cast the trainable parameters to float32"
            )
        elif "not implemented" in answer or "not supported" in answer:
            fix = "CUDA has no kernel for this dtype: compute with .float(), and cast it back"
        raise refusal(answer, op, operands, kind=Kind.DTYPE, fix=fix)
    return [getattr(torch, name) for name in answer] if answer else None


def _checked_indexing(op: str, operands: list[Operand]) -> list[Operand]:
    """Indices may be on the host, and a write takes them from any device."""
    device, indices = operands[0][1].device, (t for name, t in operands if name == "indices")
    if any(not t.is_cpu and t.device != device for t in indices) and "put" not in op:
        raise refusal(
            "indices should be either on cpu or on the same device as the indexed tensor "
            f"({device})",
            op,
            operands,
        )
    return [(n, t) for n, t in operands if n == "self" or (n == "values" and t.dim() > 0)]


def syncs(op: str, operands: list[Operand], kwargs: Mapping[str, object]) -> bool:
    if op in INDEXING:
        masks = (t for name, t in operands if name == "indices" and t.dtype == torch.bool)
        last_name, last = operands[-1]
        is_masked_fill = last_name == "values" and last.is_cpu and len(operands) == 3
        return any(not mask.is_cpu for mask in masks) and not is_masked_fill
    return op in _SYNCING or (op == "repeat_interleave" and kwargs.get("output_size") is None)
