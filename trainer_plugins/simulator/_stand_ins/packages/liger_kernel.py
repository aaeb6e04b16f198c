"""Liger's kernels as the plain layers that they replace."""

from typing import Any

from torch import Tensor, nn

from ..kernels import stand_in_for_liger


def keep_plain_layers(*args: Any, **kwargs: Any) -> None:
    stand_in_for_liger()


class LigerFusedLinearCrossEntropyLoss(nn.CrossEntropyLoss):
    def __init__(
        self,
        ce_weight: Any = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        **options: Any,
    ) -> None:
        super().__init__(ce_weight, ignore_index=ignore_index, reduction=reduction)

    def forward(self, weight: Tensor, hidden: Tensor, target: Tensor, bias: Any = None) -> Tensor:  # type: ignore[override]
        return super().forward(nn.functional.linear(hidden, weight, bias).float(), target)


class LigerRMSNorm(nn.RMSNorm):
    def __init__(self, hidden_size: int, eps: float = 1e-6, **options: Any) -> None:
        super().__init__(hidden_size, eps)


def __getattr__(name: str) -> Any:
    keep_plain_layers()
    if name.startswith("apply_liger_kernel_to"):
        return keep_plain_layers
    if name == "AutoLigerKernelForCausalLM":
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM
    if name in ("LigerCrossEntropyLoss", "LigerLayerNorm"):
        return getattr(nn, name.removeprefix("Liger"))
    raise AttributeError(name)
