"""Quantised layers whose weights are one byte each, and so frozen and beyond casting."""

import functools
import types
from typing import Any

import torch
from torch import Tensor, nn

from ...._base.notes import note

features = {"multi_backend"}
supported_torch_devices = {"cuda"}


def _say() -> None:
    note("bitsandbytes runs as plain 8-bit layers and AdamW", stand_in="bitsandbytes")


class _Quantised(nn.Parameter):
    """As in bitsandbytes, the weights are quantised when they reach the device."""

    compress_statistics, quant_type, quant_storage = True, "nf4", torch.uint8
    quant_state: Any = None
    _bytes: torch.dtype

    def __new__(cls, data: Tensor, requires_grad: bool = False, **options: Any) -> "_Quantised":
        weights: Any = super().__new__(cls, data.data, requires_grad=False)
        vars(weights).update(options)
        return weights

    def __deepcopy__(self, memo: Any) -> "_Quantised":
        return type(self)(self.data.clone(), **vars(self))

    @property
    def SCB(self) -> Tensor:
        return torch.tensor(self.quant_state.scale)

    def quantise(self) -> None:
        if self.is_floating_point():
            scale = self.data.abs().max().item() / 127 or 1.0
            self.quant_state = types.SimpleNamespace(
                scale=scale, dtype=self.dtype, shape=self.shape
            )
            self.data = (self.data / scale).round().to(torch.int8).view(self._bytes)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        self.data = self.data.to(*args, **kwargs)
        if not (self.is_cpu or self.is_meta):
            self.quantise()
        return self

    def cuda(self, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self.to("cuda" if device is None else device)


class Params4bit(_Quantised):
    _bytes = torch.uint8


class Int8Params(_Quantised):
    _bytes, has_fp16_weights = torch.int8, False


def dequantize_4bit(data: Tensor, quant_state: Any, **options: Any) -> Tensor:
    return (data.view(torch.int8) * quant_state.scale).to(quant_state.dtype)


def int8_vectorwise_dequant(data: Tensor, scale: Tensor) -> Tensor:
    return data * scale


class _State:
    """What PEFT reads of an 8-bit layer."""

    SCB, has_fp16_weights, threshold = None, False, 6.0

    def reset_grads(self) -> None:
        self.SCB = None


class _Linear(nn.Linear):
    weights_type: Any
    compute_dtype = index = None

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(input_features, output_features, bias, device=options.get("device"))
        self.take_over(options.get("compute_dtype"))

    def take_over(self, compute_dtype: Any) -> None:
        _say()
        self.weight, self.compute_dtype = self.weights_type(self.weight.data), compute_dtype
        self.state = _State()

    def forward(self, x: Tensor) -> Tensor:
        weight: Any = self.weight
        values = (
            weight
            if weight.is_floating_point()
            else dequantize_4bit(weight.data, weight.quant_state)
        )
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return nn.functional.linear(x, values.to(x.dtype), bias).to(x.dtype)


class Linear4bit(_Linear):
    weights_type = Params4bit


class Linear8bitLt(_Linear):
    weights_type = Int8Params


LinearNF4 = LinearFP4 = Linear4bit
Embedding = StableEmbedding = nn.Embedding


class _Optimizer(torch.optim.AdamW):
    def __init__(
        self, params: Any, lr: float = 1e-3, *args: Any, weight_decay: float = 0, **options: Any
    ) -> None:
        _say()
        super().__init__(params, lr, weight_decay=weight_decay)


class GlobalOptimManager:
    @classmethod
    def get_instance(cls) -> "GlobalOptimManager":
        return cls()

    def override_config(self, *args: Any, **kwargs: Any) -> None:
        """Chooses the precision of a parameter's state, which here is always float32."""

    register_module_override = register_parameters = override_config


@functools.cache
def __getattr__(name: str) -> Any:
    if not name.removeprefix("Paged").startswith(
        ("Adam", "AdEMAMix", "Lion", "RMSprop", "SGD", "LAMB", "Adagrad")
    ):
        raise AttributeError(name)
    return type(name, (_Optimizer,), {"__module__": __name__})
