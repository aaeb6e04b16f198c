"""Runs flash attention as SDPA, with its rules: half precision, and everything on one device."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer_plugins._core.findings.finding import Kind

from ..._faults import refusal
from ..._state import machine
from ..attention import require_flash_attention
from . import announce

_NO_WINDOW = (-1, -1)


def _check(name: str, values: dict[str, Tensor], bounds: dict[str, Tensor]) -> None:
    if name.startswith("flash_attn"):
        announce("flash_attn", "runs as SDPA")
    if not machine.has_chosen_flash_attention:  # else that was done where it was chosen
        require_flash_attention(name)
    operands, dtypes = [*values.items(), *bounds.items()], {t.dtype for t in values.values()}
    for label, tensor in operands:
        if tensor.is_cpu or tensor.device != values["q"].device:
            fix = f"move {label} to the device of q, and leave it out of keep_on_host"
            raise refusal(f"{label} must be on CUDA", name, operands, fix=fix)
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        message = "FlashAttention only support fp16 and bf16 data type"
        fix = (
            "with transformers, load the model in bfloat16 or set bf16=True. In a call of your "
            "own, cast q, k and v: autocast does not do it there"
        )
        raise refusal(message, name, operands, kind=Kind.DTYPE, fix=fix)
    for label, tensor in bounds.items():
        if tensor.dtype != torch.int32:
            fix = f"cast it: {label}.int()"
            raise refusal(
                f"{label} must have dtype int32", name, operands, kind=Kind.DTYPE, fix=fix
            )


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    queries, keys, mask = q.shape[2], k.shape[2], None
    left, right = (keys if size < 0 else size for size in window)
    if not machine.full_size and (min(left, right) < keys or (causal and queries != keys)):
        mask = q.new_ones(queries, keys, dtype=torch.bool)  # the last query meets the last key
        mask = mask.tril(keys - queries + (0 if causal else right)).triu(keys - queries - left)
    # The job's choice among SDPA's kernels is not meant for this call.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, dropout_p, causal and mask is None, scale=scale, enable_gqa=True
        ).transpose(1, 2)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    **options: object,
) -> Tensor:
    _check("flash_attn_func", {"q": q, "k": k, "v": v}, {})
    return _attend(q, k, v, dropout_p, softmax_scale, causal, window_size).contiguous()


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    **options: object,
) -> Tensor:
    rest = dropout_p, softmax_scale, causal, window_size
    return attend_packed("flash_attn_varlen_func", q, k, v, cu_seqlens_q, cu_seqlens_k, *rest)


def attend_packed(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *rest: Any,
) -> Tensor:
    """`rest` are the last arguments of `_attend`."""
    bounds = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    _check(name, {"q": q, "k": k, "v": v}, bounds)
    if machine.full_size:  # one sequence holds as much as all of them
        return _attend(q[None], k[None], v[None], *rest)[0]
    q_ends, k_ends = cu_seqlens_q[1:-1].tolist(), cu_seqlens_k[1:-1].tolist()
    parts = (t[None].tensor_split(e, 1) for t, e in ((q, q_ends), (k, k_ends), (v, k_ends)))
    return torch.cat([_attend(*sample, *rest)[0] for sample in zip(*parts, strict=True)])


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> object:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> object:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **options
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Tensor:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **options)


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(0, indices)


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, *unused: None) -> tuple[object, ...]:
    lengths = attention_mask.sum(-1, dtype=torch.int32)
    indices = attention_mask.flatten().nonzero().flatten()
    bounds = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, bounds, lengths.max().item(), lengths


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))
