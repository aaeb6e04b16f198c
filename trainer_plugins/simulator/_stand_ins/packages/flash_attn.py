"""Flash attention as SDPA, with its rules: half precision, and everything on one device."""

from typing import Any

import torch
from torch import Tensor

from ...._base.notes import note
from ...._findings.finding import Kind
from ..._faults import refusal
from ..attention import require_flash_attention


def _check(name: str, values: dict[str, Tensor], bounds: dict[str, Tensor]) -> None:
    note("flash_attn runs as SDPA", stand_in="flash_attn")
    require_flash_attention(name)
    operands, dtypes = [*values.items(), *bounds.items()], {t.dtype for t in values.values()}
    for label, tensor in operands:
        if tensor.is_cpu or tensor.device != values["q"].device:
            fix = f"move {label} to the device of q, and leave it out of keep_on_host"
            raise refusal(f"{label} must be on CUDA", name, operands, fix=fix)
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        message = "FlashAttention only support fp16 and bf16 data type"
        fix = "cast q, k and v with .to(torch.bfloat16): autocast does not do it here"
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
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    *args: object,
    **options: object,
) -> Any:
    q, k, v = (tensor.transpose(-2, -3) for tensor in (q, k, v))
    output = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout_p, is_causal=causal, scale=softmax_scale, enable_gqa=True
    )
    return output.transpose(-2, -3).contiguous()


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> object:
    _check("flash_attn_func", {"q": q, "k": k, "v": v}, {})
    return _attend(q, k, v, *args, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: object,
    **options: Any,
) -> Tensor:
    bounds = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    _check("flash_attn_varlen_func", {"q": q, "k": k, "v": v}, bounds)
    parts = (
        t.tensor_split(b[1:-1].tolist())
        for t, b in ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))
    )
    return torch.cat([_attend(*sample, *args, **options) for sample in zip(*parts, strict=True)])


def flash_attn_qkvpacked_func(qkv: Tensor, *args: object, **options: Any) -> object:
    return flash_attn_func(*qkv.unbind(2), *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: object, **options: Any) -> object:
    return flash_attn_func(q, *kv.unbind(2), *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: object, **options: object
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


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[object, ...]:
    lengths = attention_mask.sum(-1, dtype=torch.int32)
    indices = attention_mask.flatten().nonzero().flatten()
    bounds = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, bounds, lengths.max().item(), lengths


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy(0, indices, hidden_states).unflatten(0, (batch, seqlen))
