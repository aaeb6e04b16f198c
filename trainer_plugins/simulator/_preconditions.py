"""Refuses the calls that one of CUDA's kernels does not take, and the CPU's does.

tests/simulator/test_cuda_only_refusals.py holds these rules against PyTorch's CUDA build.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from trainer_plugins._core.cards import ANY_CARD
from trainer_plugins._core.findings.finding import Kind

from ._faults import refusal
from ._state import machine

Arguments = Mapping[str, Any]  # by their names in the operator's schema

_POOLS = ("avg_pool3d", "adaptive_max_pool2d", "fractional_max_pool2d", "fractional_max_pool3d")
_SUMMING_BACKWARD = (
    *(*_POOLS, "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "max_pool3d_with_indices"),
    *("upsample_linear1d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *("reflection_pad1d", "reflection_pad3d", "grid_sampler_2d", "grid_sampler_3d"),
)
_NO_REDUCTION, _MAXIMUM = 0, 2  # as ATen numbers a loss's reduction and an embedding bag's mode
_MEDIAN_VARIES = torch.__version__ < "2.16"
# The kernels with no deterministic form, each with a test of the arguments for which that holds.
_NOT_DETERMINISTIC: dict[str, Callable[[Arguments], object]] = {
    **{f"{name}_backward": lambda call: True for name in (*_SUMMING_BACKWARD, "ctc_loss")},
    "nll_loss2d_forward": lambda call: call["reduction"] != _NO_REDUCTION,
    "_embedding_bag_backward": lambda call: call["mode"] == _MAXIMUM,
    # The simulator counts integers, which CUDA can do deterministically, as float64.
    "histc": lambda call: call["self"].dtype != torch.float64,
    "bincount": lambda call: call.get("weights") is not None,
    **dict.fromkeys(("median", "nanmedian"), lambda call: "dim" in call and _MEDIAN_VARIES),
    **dict.fromkeys(("put", "index_reduce"), lambda call: True),
    "scatter_reduce": lambda call: call["reduce"] == "prod",
    "scatter": lambda call: call.get("reduce") == "multiply" and "src" in call,
}


class Precondition(NamedTuple):
    holds: Callable[[Arguments], bool]
    message: str  # CUDA's own
    fix: str


def _layout(tensor: torch.Tensor) -> list[tuple[int, int]]:
    return [
        (size, step) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
    ]


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride)[::-1]).is_contiguous()


def _state_matches_weights(call: Arguments) -> bool:
    """The CPU's kernel trusts this, and writes past the end of a state that is too small."""
    rows = zip(*(call[name] for name in ("self", "grads", "exp_avgs", "exp_avg_sqs")), strict=True)
    return all(
        _is_dense(weight) and all(_layout(other) == _layout(weight) for other in others)
        for weight, *others in rows
    )


def _is_deterministic_if_asked(op: str) -> Precondition:
    def holds(call: Arguments) -> bool:
        is_asked = torch.are_deterministic_algorithms_enabled()
        is_strict = is_asked and not torch.is_deterministic_algorithms_warn_only_enabled()
        return not (is_strict and _NOT_DETERMINISTIC[op](call))

    return Precondition(
        holds,
        f"{op} does not have a deterministic implementation on CUDA, but you set "
        "'torch.use_deterministic_algorithms(True)', as full_determinism does",
        "pass warn_only=True to use_deterministic_algorithms, or avoid this operation",
    )


_FUSED_ADAM = Precondition(
    _state_matches_weights,
    "params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout",
    "a fused optimizer needs each weight to be dense, and its gradient and state to have its shape "
    "and strides. Resize a weight or change its memory format before the optimizer has any state",
)
PRECONDITIONS = {
    **{op: _is_deterministic_if_asked(op) for op in _NOT_DETERMINISTIC},
    "_fused_adam": _FUSED_ADAM,
    "_fused_adamw": _FUSED_ADAM,
    "_int_mm": Precondition(
        lambda call: len(call["self"]) > 16 and all(size % 8 == 0 for size in call["mat2"].shape),
        "self.size(0) needs to be greater than 16, and the other sizes multiples of 8",
        "pad the operands to those sizes",
    ),
    "_scaled_mm": Precondition(
        # Without `--gpu` the card is made up, and the job's own may well have float8.
        lambda call: machine.card is ANY_CARD or machine.card.capability >= (8, 9),
        "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9",
        "turn float8 off, or take a card that has it, such as an L4 or an H100",
    ),
    "linalg_lstsq": Precondition(
        lambda call: call.get("driver") in (None, "gels"),
        "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA",
        "leave the driver out, or solve on the host",
    ),
}


def require_preconditions(op: str, arguments: Arguments) -> None:
    if not (rule := PRECONDITIONS[op]).holds(arguments):
        raise refusal(rule.message, op, kind=Kind.SETUP, fix=rule.fix)
