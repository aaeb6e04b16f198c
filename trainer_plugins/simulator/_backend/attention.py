"""Implements scaled dot-product attention, for plain tensors and for DTensors."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer_plugins._core.foreign import Method

from .. import _private as private
from .. import _rules, _settings
from .._memory.fused import has_a_fused_kernel
from .._private import aten
from .._state import SimulatorError, machine
from .memory import on_host


def _with_math_attention() -> AbstractContextManager[object]:
    """A script may allow only kernels that CUDA has for its inputs, and the CPU has not."""
    if torch.backends.cuda.math_sdp_enabled():
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: object,
) -> Tensor:
    """Take the CPU's fused kernel where the CPU would, for its speed and its rounding."""
    _settings.require_an_attention_kernel(query, mask)
    with private.without_modes():
        tensors = [query, key, value, *([] if mask is None else [mask])]
        _rules.common_device("attention", [("input", t) for t in tensors], frozenset())
        # torch's rules for sharding and for ring attention know only CUDA's fused operators. Its
        # plain formula also works on DTensors, unless it has to make a causal mask.
        needs_flash = hasattr(query, "device_mesh") and mask is None and (is_causal or not dropout)
        if needs_flash and has_a_fused_kernel(query, key, value, mask):
            flash = aten._scaled_dot_product_flash_attention
            return flash(query, key, value, dropout, is_causal, scale=options.get("scale"))[0]
        measured = machine.fused_kernels.get("attention")
        if measured and has_a_fused_kernel(query, key, value, mask):
            return measured(query, key, value, mask)
        real = [t for t in tensors if type(t) in (Tensor, torch.nn.Parameter) and not t.is_cpu]
        hosts = [on_host(t).requires_grad_(t.requires_grad) for t in real]
        options_in_full = {"dropout_p": dropout, "is_causal": is_causal, **options}
        is_plain = not measured and len(hosts) == len(tensors) and query.dim() == 4
        with _with_math_attention():
            if not (is_plain and private.picks_flash_attention(*hosts, **options_in_full)):
                stock = aten.scaled_dot_product_attention.default.decompose
                return stock(query, key, value, mask, dropout, is_causal, **options)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
        return aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, dropout, is_causal, attn_mask=mask, scale=options.get("scale")
        )[0]


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    **scale: object,
) -> tuple[object, ...]:
    """Returns the output, its log-sum-exp, and what only CUDA's backward kernel would read."""
    if dropout:
        raise SimulatorError(
            "Dropout inside causal attention on a DTensor cannot be simulated. Check the script "
            "with an attention dropout of 0."
        )
    with private.without_modes():
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        results = flash(query, key, value, dropout, is_causal, **scale)
        seed, offset = (query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
        return *results, None, None, query.shape[2], key.shape[2], seed, offset, query.new_empty(0)


def _flash_backward(*args: Any, **scale: object) -> tuple[Tensor, ...]:
    *tensors, _, _, _, _, dropout, is_causal, _, _ = args
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    with private.without_modes():
        return backward(*tensors, dropout, is_causal, **scale)


KERNELS: dict[str, Method] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
}
