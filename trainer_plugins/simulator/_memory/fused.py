"""Stands in for the operators that CUDA fuses, holding as much memory and computing nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._private import aten, composite
from .._state import machine

_HALVES = (torch.float16, torch.bfloat16)
_EFFICIENT_TAKES_GROUPS = torch.__version__ >= "2.14"  # of queries that share a key


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        torch.broadcast_shapes(mask.shape, (*query.shape[:-1], key.shape[-2]))
        if mask.dtype == torch.bool:
            mask = torch.empty_like(mask, dtype=query.dtype)
    return _Attention.apply(query, key, value, mask)


def has_a_fused_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether CUDA would take a fused kernel for these inputs, among those that the job allows."""
    is_modern, widths = machine.card.is_ampere_or_later, {query.shape[-1], value.shape[-1]}
    if {(tensor.dim(), tensor.dtype) for tensor in (query, key, value)} != {(4, query.dtype)}:
        return False
    if query.shape[-1] != key.shape[-1] or len(query) != len(key):
        return False
    is_flash = is_modern and query.dtype in _HALVES and mask is None and len(widths) == 1
    is_allowed = torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.cudnn_sdp_enabled()
    if is_flash and max(widths) <= 256 and is_allowed:
        return True
    if key.shape[1] != query.shape[1] and not _EFFICIENT_TAKES_GROUPS:
        return False
    dtypes = (torch.float32, *(_HALVES if is_modern else [torch.float16]))
    is_aligned = all(width * query.element_size() % 16 == 0 for width in widths)
    return query.dtype in dtypes and is_aligned and torch.backends.cuda.mem_efficient_sdp_enabled()


def _by_token(like: Tensor, width: int) -> Tensor:
    """Fused kernels lay the heads of one token side by side."""
    batch, heads, length, _ = like.shape
    return like.new_zeros(batch, length, heads, width).transpose(1, 2)


class _Attention(torch.autograd.Function):
    """Keeps one sum for each row of the score matrix, and never the matrix."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        batch, heads, length, _ = query.shape
        width = value.shape[-1]
        strides = (length * heads * width, width, heads * width, 1)
        output = query.new_empty_strided((batch, heads, length, width), strides).zero_()
        sums = query.new_empty(query.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, output, sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *_ = ctx.saved_tensors
        gradients = [_by_token(tensor, tensor.shape[-1]) for tensor in (query, key, value)]
        scratch = [query.new_empty(query.shape, dtype=torch.float32)]
        if key.shape[1] != query.shape[1]:  # first for each head, and then summed by group
            shapes = ((*query.shape[:2], *tensor.shape[2:]) for tensor in (key, value))
            scratch += map(query.new_empty, shapes)
        scores = (*query.shape[:-1], key.shape[-2])
        return *gradients, query.new_zeros(scores) if ctx.needs_input_grad[3] else None


def rms_norm(
    values: Tensor, shape: Any, weight: Tensor | None = None, eps: object = None
) -> Tensor:
    if weight is not None and weight.dtype != values.dtype:
        return composite(aten.rms_norm.default, values, shape, weight, eps)
    return aten.native_layer_norm(values, shape, weight, None, 1e-5)[0]  # it holds as much


def dropout(values: Tensor) -> Tensor:
    """It keeps a mask of one byte for each element."""
    return _Dropout.apply(values)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(torch.empty_like(values, dtype=torch.float8_e5m2))  # as a blank
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (_,) = ctx.saved_tensors
        return gradient.clone()


KERNELS: dict[str, Callable[..., Tensor]] = {f.__name__: f for f in (attention, dropout, rms_norm)}
