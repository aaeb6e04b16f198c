"""Chooses the kernel that CUDA would run for scaled dot-product attention, or refuses as it would.

The choice decides how the output is laid out, whether it has a second derivative, and how much
memory it takes. tests/simulator/test_attention.py holds it against PyTorch's CUDA build.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from trainer_plugins._core.cards import Card
from trainer_plugins._core.findings.finding import Kind

from ._faults import refusal

FLASH, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_HEAD = 256
_LITTLE_SHARED_MEMORY = ((8, 6), (8, 9), (12, 0))  # too little for flash attention's widest heads
_LARGEST_BATCH_WITH_DROPOUT = 65_535  # of the efficient kernel
# Since then the efficient kernel takes groups of queries that share a key, a single key needs no
# `enable_gqa`, and inputs with no batch dimension are given one.
FUSES_MORE = torch.__version__ >= "2.14"


class Attention(NamedTuple):
    """The arguments of one call, in torch's order. Tensors are (batch, heads, length, width)."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def widths(self) -> set[int]:
        return {tensor.shape[-1] for tensor in self.inputs}

    @property
    def has_groups(self) -> bool:
        return any(tensor.shape[1] != self.query.shape[1] for tensor in self.inputs)


def choose_kernel(call: Attention, card: Card) -> SDPBackend | None:
    """The first kernel that the job allows and that takes the call."""
    allowed = torch.backends.cuda
    kernels: dict[SDPBackend, tuple[bool, Callable[[Attention, Card], bool]]] = {
        FLASH: (allowed.flash_sdp_enabled(), _flash_takes),
        EFFICIENT: (allowed.mem_efficient_sdp_enabled(), _efficient_takes),
        MATH: (allowed.math_sdp_enabled(), lambda *_: True),
        CUDNN: (allowed.cudnn_sdp_enabled(), _cudnn_takes),
    }
    prefers_cudnn, can_be_fused = card.capability[0] in (9, 10), _can_be_fused(call)
    for kernel in [CUDNN, *kernels] if prefers_cudnn else kernels:
        is_allowed, takes = kernels[kernel]
        if is_allowed and (kernel is MATH or can_be_fused) and takes(call, card):
            return kernel
    return None


def _can_be_fused(call: Attention) -> bool:
    """What all three fused kernels ask."""
    query, key, value = call.inputs
    if any(t.is_nested or t.dim() != 4 or t.dtype != query.dtype for t in call.inputs):
        return False
    if not all(t.numel() and len(t) == len(query) for t in call.inputs):
        return False
    heads = key.shape[1]
    may_group = call.enable_gqa or (FUSES_MORE and heads == 1)
    is_grouped = may_group and value.shape[1] == heads and query.shape[1] % heads == 0
    has_dense_rows = all(t.stride(-1) == 1 for t in (*call.inputs, call.attn_mask) if t is not None)
    return (is_grouped or not call.has_groups) and has_dense_rows and query.shape[3] == key.shape[3]


def _flash_takes(call: Attention, card: Card) -> bool:
    is_square = call.query.shape[2] == call.key.shape[2]
    if call.attn_mask is not None or (call.is_causal and not is_square):
        return False
    width, has_a_backward_pass = max(call.widths), any(t.requires_grad for t in call.inputs)
    needs_more = 192 < width <= 224 or (width > 224 and call.dropout_p)
    if needs_more and has_a_backward_pass and card.capability in _LITTLE_SHARED_MEMORY:
        return False
    fits = len(call.widths) == 1 and width <= _WIDEST_HEAD
    return fits and call.query.dtype in _HALVES and card.is_ampere_or_later


def _efficient_takes(call: Attention, card: Card) -> bool:
    if call.has_groups and not FUSES_MORE:
        return False
    dtype = call.query.dtype
    alignments = {torch.float16: 8, torch.float32: 1}
    if card.is_ampere_or_later:
        alignments |= {torch.bfloat16: 8, torch.float32: 4}
    return dtype in alignments and all(width % alignments[dtype] == 0 for width in call.widths)


def _cudnn_takes(call: Attention, card: Card) -> bool:
    if torch.are_deterministic_algorithms_enabled() or call.key.shape[2] == 1:
        return False
    if (mask := call.attn_mask) is not None and (mask.requires_grad or mask.dim() not in (2, 4)):
        return False
    fits = all(width % 8 == 0 and width <= _WIDEST_HEAD for width in call.widths)
    return fits and call.query.dtype in _HALVES and card.is_ampere_or_later


def require_a_kernel(call: Attention, card: Card) -> SDPBackend:
    """Raises CUDA's error if no kernel is left, or if the one that it chooses would raise."""
    query, key, value, mask = call[:4]

    def refuse(message: str, kind: Kind, fix: str) -> Exception:
        operands = (item for item in call._asdict().items() if isinstance(item[1], Tensor))
        return refusal(message, "attention", operands, kind=kind, fix=fix)

    cast = "cast the mask with .bool(), or an additive one to the query's dtype"
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        message = "Expected attn_mask dtype to be bool or float or to match query dtype"
        raise refuse(message, Kind.DTYPE, cast)
    if (kernel := choose_kernel(call, card)) is None:
        raise refuse(
            "No available kernel. None of the allowed attention kernels takes these inputs",
            Kind.SETUP,
            "allow SDPBackend.MATH too. The other kernels take only inputs of four dimensions, and "
            "flash attention needs half precision, no mask and an Ampere GPU",
        )
    if kernel is not MATH and key.shape[2] != value.shape[2]:
        message = "Key and Value must have the same sequence length"
        raise refuse(message, Kind.SETUP, "give each key one value")
    if kernel is not EFFICIENT:
        return kernel
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        fix = f"{cast}. Only cuDNN's kernel, which torch prefers on an H100, does not ask for that"
        raise refuse("invalid dtype for bias - should match query's dtype", Kind.DTYPE, fix)
    if mask is not None and mask.shape[-1] == 1 < key.shape[2]:
        fix = "give the mask one column for each key, with .expand(...).contiguous()"
        raise refuse("(*bias): last dimension must be contiguous", Kind.SETUP, fix)
    if call.dropout_p and len(query) > _LARGEST_BATCH_WITH_DROPOUT:
        raise refuse(
            "Efficient attention cannot produce valid seed and offset outputs when the batch size "
            f"exceeds ({_LARGEST_BATCH_WITH_DROPOUT})",
            Kind.SETUP,
            "attend in smaller batches, or under sdpa_kernel(SDPBackend.MATH)",
        )
    return kernel


def empty_output(call: Attention, kernel: SDPBackend) -> Tensor:
    """The efficient kernel lays a token's heads side by side. The others follow the query."""
    query, shape = call.query, (*call.query.shape[:3], call.value.shape[3])
    if kernel is EFFICIENT:
        order = [0, 2, 1, 3]
    elif shape[3] % 8:  # Flash attention works on a padded copy of such a query.
        order = [0, 1, 2, 3]
    else:
        order = [*sorted(range(3), key=query.stride().__getitem__, reverse=True), 3]
    return torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
