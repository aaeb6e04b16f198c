"""Applies CUDA's autocast policies, from the operator lists in ATen/autocast_mode.h."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from trainer_plugins._core.patching import Patches
from trainer_plugins._core.torch_compat import map_tensors

from .. import _private as private
from .._state import NAME, device_of

_KEY = "AutocastPrivateUse1"
_LOWER_PRECISION = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot
    linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention
"""
# ATen does not list `trace`, but its CUDA kernel calls `sum`, and so gives float32 too.
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm
    group_norm frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss
    huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp trace upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm
    linalg_matrix_norm linalg_matrix_norm.str_ord sum sum.dim_IntList
    norm.Scalar norm.ScalarOpt_dim
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
"""
_casts: dict[int, tuple[torch.Tensor, torch.Tensor]] | None = None  # see cache_casts


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and device_of(value).type == NAME
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


def _cast(value: Any, dtype: torch.dtype) -> object:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf
    if _casts is None or not (is_weight and private.caches_casts_of(value)):
        return value.to(dtype)
    if id(value) not in _casts:
        _casts[id(value)] = value, value.to(dtype)
    return _casts[id(value)][1]


def cache_casts(patches: Patches) -> None:
    """CUDA's autocast keeps its casts of trainable weights until its outermost block ends."""

    def clear(original: Callable[[], None]) -> None:
        casts.clear()
        original()

    patches.set(sys.modules[__name__], "_casts", casts := dict[int, object]())
    patches.wrap(torch, "clear_autocast_cache", clear)


def _widest(args: tuple[Any, ...]) -> torch.dtype:
    has_float32 = any(_is_eligible(arg) and arg.dtype == torch.float32 for arg in args)
    return torch.float32 if has_float32 else torch.get_autocast_dtype(NAME)


def _run(
    op: private.Operator, choose: Callable[..., torch.dtype], *args: Any, **kwargs: object
) -> object:
    with private.without_modes(), private.without_key(_KEY):
        if any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
            return op(*args, **kwargs)  # the caller has chosen
        dtype = choose(args)
        return op(*(_cast(arg, dtype) for arg in args), **kwargs)


def _refuse_bce(*args: object, **kwargs: object) -> None:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


def _run_in_float32(op: private.Operator, first: torch.Tensor, *args: object) -> object:
    def narrowed(result: torch.Tensor) -> torch.Tensor:
        return result.to(first.dtype) if result.is_floating_point() else result

    with private.without_modes():
        return map_tensors(narrowed, _run(op, lambda args: torch.float32, first, *args))


@functools.cache
def register_torchvisions(torchvision: object) -> None:
    """Its operators, such as `nms` and `roi_align`, all have this policy on CUDA."""
    for name in private.operators_with_kernel("AutocastCUDA", "torchvision"):
        op = getattr(torch.ops.torchvision, name).default
        private.register(name, functools.partial(_run_in_float32, op), _KEY, "torchvision")


def register_autocast() -> None:
    for names, choose in (
        (_LOWER_PRECISION, lambda args: torch.get_autocast_dtype(NAME)),
        (_FLOAT32, lambda args: torch.float32),
        (_WIDEST, _widest),
    ):
        for name in names.split():
            if op := private.find_operator(name):  # the lists span torch versions
                private.register(name, functools.partial(_run, op, choose), _KEY)
    private.register("binary_cross_entropy", _refuse_bce, _KEY)
    private.register("*", torch.library.fallthrough_kernel, _KEY)
