"""Sets torch_npu up in every Python process that `run` starts."""

import ctypes
import sys
from pathlib import Path

import torch
import torch_npu  # noqa: F401

sys.path.append(str(Path(__file__).parents[2] / "site"))
import hollow_values

aten = torch.ops.aten


def gradients(function, grad, *inputs):
    with (
        torch.enable_grad(),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
    ):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(function(*inputs), inputs, grad)


def backward_of(forward):
    """The gradient of `forward` in its first argument."""
    return lambda grad, x, *rest, **options: gradients(
        lambda x: forward(x, *rest, **options), grad, x
    )[0]


def attention(query, key, value, attn_mask=None, *rest, **options):
    """Ascend's fused attention has no values here, so this is the math kernel."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
            ~attn_mask, -torch.inf
        )
    return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, *rest, **options)[
        0
    ]


def dropout(x, p=0.5, training=True, inplace=False):
    """Ascend's dropout keeps its mask as bits, which have no values here."""
    return x * (torch.empty_like(x).bernoulli_(1 - p) / (1 - p)) if training and p else x


def one_hot(tensor, num_classes=-1, stock=torch.nn.functional.one_hot):
    """Ascend's runs below the dispatcher, and so has no values here."""
    return stock(tensor.cpu(), num_classes).to(tensor.device)


hollow_values.DEVICE, hollow_values.KEY = "npu", "PrivateUse1"
hollow_values.RUNTIME = ctypes.CDLL("libascendcl.so")
# torch_npu's own operators that autograd reaches from ordinary torch calls.
hollow_values.STAND_INS |= {
    "matmul_backward": lambda grad, left, right, mask: gradients(torch.matmul, grad, left, right),
    "npu_gather_backward": lambda grad, size, dim, index, sparse: grad.new_zeros(size).scatter_add(
        dim, index, grad
    ),
    "get_npu_format": lambda x: 2,  # ND, the plain layout
    **dict.fromkeys(("npu_format_cast", "_npu_format_cast"), lambda x, *rest, **options: x),
    "npu_format_cast_": lambda x, *rest, **options: x,
    "kl_div_backward": backward_of(aten.kl_div),
    "l1_loss_backward": backward_of(aten.l1_loss),
    "npu_binary_cross_entropy_with_logits_backward": backward_of(
        aten.binary_cross_entropy_with_logits
    ),
    "repeat_interleave_backward_int": backward_of(torch.repeat_interleave),
    "repeat_interleave_backward_tensor": backward_of(torch.repeat_interleave),
    **{
        name: lambda x, dtype, *rest, **options: x.to(dtype)
        for name in (
            "npu_dtype_cast",
            "_npu_dtype_cast",
            "npu_dtype_cast_backward",
            "_npu_dtype_cast_backward",
        )
    },
}
torch.nn.functional.scaled_dot_product_attention = attention
torch.nn.functional.dropout = dropout
torch.nn.functional.one_hot = one_hot
# HCCL's all_gather into a list has no values here, and DDP compares its ranks' shapes with that.
torch.nn.parallel.distributed._verify_param_shape_across_processes = lambda *args: None
hollow_values.install()
