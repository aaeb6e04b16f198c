"""Quantised layers whose weights are one byte each, and so frozen and beyond casting."""

import functools
import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ...._base.notes import note
from ..._memory.blanks import blank_storage
from ..._memory.meter import Use
from ..._state import doubt, machine

features = {"multi_backend"}
supported_torch_devices = {"cuda"}


def _say() -> None:
    note("bitsandbytes runs as plain 8-bit layers and AdamW", stand_in="bitsandbytes")


class _Quantised(nn.Parameter):
    """As in bitsandbytes, the weights are quantised when they reach the device."""

    compress_statistics, quant_type, quant_storage = True, "nf4", torch.uint8
    quant_state: Any = None
    _bytes: torch.dtype

    def __new__(cls, data: Tensor, requires_grad: bool = False, **options: object) -> "_Quantised":
        weights: Any = super().__new__(cls, data.data, requires_grad=False)
        vars(weights).update(options)
        return weights

    def __deepcopy__(self, memo: object) -> "_Quantised":
        return type(self)(self.data.clone(), **vars(self))

    @property
    def SCB(self) -> Tensor:
        return torch.tensor(self.quant_state.scale)

    def quantise(self) -> None:
        if not self.is_floating_point():
            return
        scale = self.data.abs().max().item() / 127 or 1.0
        self.quant_state = types.SimpleNamespace(scale=scale, dtype=self.dtype, shape=self.shape)
        if machine.full_size:
            packed = torch.empty(0, dtype=self._bytes, device=self.device)
            self.data = packed.set_(_blank_on(self.device, self._packed_size()))
        else:
            self.data = (self.data / scale).round().to(torch.int8).view(self._bytes)

    def _packed_size(self) -> int:
        """With a float32 scale for each row."""
        return self.numel() + 4 * len(self)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        self.data = self.data.to(*args, **kwargs)
        if not (self.is_cpu or self.is_meta):
            self.quantise()
        return self

    def cuda(self, device: Any = None, *args: object, **kwargs: object) -> Any:
        return self.to("cuda" if device is None else device)


class Params4bit(_Quantised):
    _bytes = torch.uint8

    def _packed_size(self) -> int:
        """With a scale for each 64 weights, which double quantisation cuts to about a byte."""
        return self.numel() // 2 + int(
            self.numel() / 64 * (1 + 4 / 256 if self.compress_statistics else 4)
        )


class Int8Params(_Quantised):
    _bytes, has_fp16_weights = torch.int8, False


def _blank_on(device: torch.device, size: int) -> Any:
    return (
        blank_storage(size) if device.type == "cpu" else torch.UntypedStorage(size, device=device)
    )


def dequantize_4bit(data: Tensor, quant_state: types.SimpleNamespace, **options: object) -> Tensor:
    if machine.full_size:
        values = data.new_zeros(quant_state.shape, dtype=quant_state.dtype)
        machine.full_size.label([values], Use.WEIGHTS)
        return values
    return (data.view(torch.int8) * quant_state.scale).to(quant_state.dtype)


def int8_vectorwise_dequant(data: Tensor, scale: Tensor) -> Tensor:
    return data * scale


class _State:
    """What PEFT reads of an 8-bit layer."""

    SCB, has_fp16_weights, threshold = None, False, 6.0

    def reset_grads(self) -> None:
        self.SCB = None


class _Product(torch.autograd.Function):
    """As in bitsandbytes, backward dequantises again, and nothing is kept for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any) -> Tensor:
        ctx.weight = weight
        return x @ dequantize_4bit(weight.data, weight.quant_state).to(x.dtype).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        values = dequantize_4bit(ctx.weight.data, ctx.weight.quant_state)
        return gradient @ values.to(gradient.dtype), None


class _Linear(nn.Linear):
    weights_type: Any
    compute_dtype = index = None

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        *args: object,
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
        if weight.is_floating_point():
            result = nn.functional.linear(x, weight.to(x.dtype))
        else:
            result = _Product.apply(x.to(self.compute_dtype or x.dtype), weight)
        return (result if self.bias is None else result + self.bias.to(result.dtype)).to(x.dtype)


class Linear4bit(_Linear):
    weights_type = Params4bit


class Linear8bitLt(_Linear):
    weights_type = Int8Params


LinearNF4 = LinearFP4 = Linear4bit
Embedding = StableEmbedding = nn.Embedding


class _Optimizer(torch.optim.AdamW):
    def __init__(
        self, params: Any, lr: float = 1e-3, *args: object, weight_decay: float = 0, **options: Any
    ) -> None:
        _say()
        super().__init__(params, lr, weight_decay=weight_decay)
        name = type(self).__name__
        self._state_count = (
            3 if "AdEMAMix" in name else 2 if "Adam" in name or "LAMB" in name else 1
        )
        self._has_bytes = "8bit" in name or options.get("optim_bits") == 8
        if name.startswith("Paged") or options.get("is_paged"):
            doubt(
                "a paged optimizer's state is not counted: it spills to the host, at a cost in time"
            )
            self._state_count = 0

    def step(self, closure: Any = None) -> Any:
        if not machine.full_size:
            return super().step(closure)
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if parameter.grad is not None and parameter not in self.state:
                self.state[parameter] = {"state": self._new_state(parameter)}
        return closure and closure()

    def _new_state(self, parameter: Tensor) -> Tensor:
        """8-bit state has a float32 scale for each 256 elements."""
        is_wide = parameter.numel() < 4096 or GlobalOptimManager.keeps_32_bits(parameter)
        width = 1 + 4 / 256 if self._has_bytes and not is_wide else 4
        return parameter.new_empty(
            int(self._state_count * parameter.numel() * width / 4), dtype=torch.float32
        )


class GlobalOptimManager:
    _wide: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()

    @classmethod
    def get_instance(cls) -> "GlobalOptimManager":
        return cls()

    @classmethod
    def keeps_32_bits(cls, parameter: Tensor) -> bool:
        return any(parameter is module.weight for module in cls._wide)

    def register_module_override(self, module: nn.Module, name: str, config: Any) -> None:
        if name == "weight" and config.get("optim_bits") == 32:
            self._wide.add(module)

    def override_config(self, *args: object, **kwargs: object) -> None:
        """Chooses the precision of a parameter's state, which here changes no value."""

    register_parameters = override_config


@functools.cache
def __getattr__(name: str) -> Any:
    if not name.removeprefix("Paged").startswith(
        ("Adam", "AdEMAMix", "Lion", "RMSprop", "SGD", "LAMB", "Adagrad")
    ):
        raise AttributeError(name)
    return type(name, (_Optimizer,), {"__module__": __name__})
