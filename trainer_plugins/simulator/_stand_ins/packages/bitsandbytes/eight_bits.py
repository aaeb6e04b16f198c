"""Quantises to one weight in a byte, with a scale for each row."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins.simulator._state import machine

from .weights import Product, Quantised, as_weights, blank


def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Tensor:
    if machine.full_size:
        return as_weights(A.new_empty(A.shape, dtype=torch.float16))
    return A * stats.to(A.device)[:, None] / 127


class Int8Params(Quantised):
    has_fp16_weights, CB = False, None
    SCB: Tensor | None = None

    def quantise(self) -> None:
        if self.has_fp16_weights or not self.is_floating_point():
            return
        values, self.requires_grad = self.data, False
        if machine.full_size:
            self.SCB = values.new_ones(len(values), dtype=torch.float32)
            self.data = blank(values, values.numel(), torch.int8).view(values.shape)
        else:
            self.SCB = values.float().abs().amax(1).clamp(min=1e-30)
            self.data = (values / self.SCB[:, None] * 127).round().to(torch.int8)


class _State:
    """What PEFT reads of an 8-bit layer."""

    SCB = None

    def __init__(self, has_fp16_weights: bool, threshold: float) -> None:
        self.has_fp16_weights, self.threshold = has_fp16_weights, threshold

    def reset_grads(self) -> None:
        self.SCB = None


class Linear8bitLt(nn.Linear):
    """Stands in for bitsandbytes' 8-bit layer. Each pass dequantises the weights and multiplies."""

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        has_fp16_weights: bool = True,
        threshold: float = 0.0,
        index: object = None,
        device: torch.types.Device = None,
    ) -> None:
        super().__init__(input_features, output_features, bias, device)
        self.weight = Int8Params(self.weight, has_fp16_weights, has_fp16_weights=has_fp16_weights)
        self.state, self.index = _State(has_fp16_weights, threshold), index

    def _scales(self) -> Tensor | None:
        return getattr(self.weight, "SCB", None)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (scales := self._scales()) is not None:
            destination[f"{prefix}SCB"] = scales
            destination[f"{prefix}weight_format"] = torch.tensor(0, dtype=torch.uint8)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        state_dict.pop(f"{prefix}weight_format", None)
        if f"{prefix}SCB" in state_dict:
            vars(self.weight)["SCB"] = state_dict.pop(f"{prefix}SCB")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, x: Tensor) -> Tensor:
        if (scales := self._scales()) is None:
            result = nn.functional.linear(x, self.weight.to(x.dtype))
        else:
            dequantise = functools.partial(int8_vectorwise_dequant, self.weight.data, scales)
            result = Product.apply(x, dequantise)
        return (result if self.bias is None else result + self.bias.to(result.dtype)).to(x.dtype)
