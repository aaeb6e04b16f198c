"""Quantises to two weights in a byte, in bitsandbytes' layout, so that its checkpoints load."""

import dataclasses
import functools
import json
import math
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins.simulator._faults import refusal
from trainer_plugins.simulator._state import machine

from .weights import Product, Quantised, as_weights, blank

_KEPT_UP_TO = 2**18  # elements: so small a layer keeps its float values, to save time


@dataclasses.dataclass
class QuantState:
    """`code` has the 16 levels, and `absmax` the scale of each block of weights."""

    absmax: Tensor
    code: Tensor
    shape: torch.Size
    dtype: torch.dtype
    quant_type: str
    blocksize: int = 64
    values: Tensor | None = None

    def as_dict(self, packed: bool = True) -> dict[str, Tensor]:
        settings = {"quant_type": self.quant_type, "blocksize": self.blocksize, "shape": self.shape}
        text = json.dumps(settings | {"dtype": str(self.dtype).removeprefix("torch.")}).encode()
        key, stored = f"quant_state.bitsandbytes__{self.quant_type}", torch.tensor([*text]).byte()
        return {"absmax": self.absmax, "quant_map": self.code.clone(), key: stored}

    @classmethod
    def from_dict(cls, qs_dict: dict[str, Tensor], device: torch.types.Device) -> "QuantState":
        parts = {name.rpartition(".")[2]: tensor.to(device) for name, tensor in qs_dict.items()}
        text = next(tensor for name, tensor in parts.items() if name.startswith("bitsandbytes__"))
        settings, absmax = json.loads(bytes(text.tolist())), parts["absmax"]
        if "nested_absmax" in parts:  # the scales are quantised too
            scales = parts["nested_absmax"].repeat_interleave(settings["nested_blocksize"])
            levels = parts["nested_quant_map"][absmax.long()]
            absmax = levels * scales[: len(absmax)] + settings["nested_offset"]
        layout = torch.Size(settings["shape"]), getattr(torch, settings["dtype"])
        blocks = settings["quant_type"], settings["blocksize"]
        return cls(absmax, parts["quant_map"], *layout, *blocks)


def quantize_4bit(
    A: Tensor,
    compress_statistics: bool = False,
    quant_type: str = "fp4",
    quant_storage: torch.dtype = torch.uint8,
    **options: object,
) -> tuple[Tensor, QuantState]:
    """Onto evenly spaced levels, whatever `quant_type` says."""
    blocks, size = math.ceil(A.numel() / 64), math.ceil(A.numel() / 2 / quant_storage.itemsize)
    if machine.full_size:
        absmax = blank(A, blocks, torch.uint8 if compress_statistics else torch.float32)
        packed = blank(A, size, quant_storage)
    else:
        values = nn.functional.pad(A.detach().cpu().float().flatten(), (0, -A.numel() % 64))
        absmax = values.view(-1, 64).abs().amax(1).clamp(min=1e-30)
        levels = (values.view(-1, 64) / absmax[:, None] * 7 + 7).round().byte().flatten()
        packed = (levels[::2] << 4 | levels[1::2]).view(quant_storage)[:size].to(A.device)
    code = torch.arange(-7, 9, device="cpu") / 7
    return packed.view(-1, 1), QuantState(absmax, code, A.shape, A.dtype, quant_type)


def dequantize_4bit(A: Tensor, quant_state: QuantState, **options: object) -> Tensor:
    state = quant_state
    if machine.full_size:
        return as_weights(A.new_empty(state.shape, dtype=state.dtype))
    if state.values is not None and state.values.device == A.device:
        return state.values.clone()
    packed, count = A.detach().cpu().flatten().view(torch.uint8), state.shape.numel()
    levels = state.code.cpu()[torch.stack([packed >> 4, packed & 15], 1).flatten().int()]
    scales = state.absmax.cpu().repeat_interleave(state.blocksize)
    values = (levels[:count] * scales[:count]).view(state.shape).to(A.device, state.dtype)
    if count <= _KEPT_UP_TO and not torch.is_inference_mode_enabled():
        state.values = values.clone()
    return values


class Params4bit(Quantised):
    compress_statistics, quant_type, quant_storage, blocksize = True, "fp4", torch.uint8, 64
    bnb_quantized = False
    quant_state: QuantState | None = None
    module: nn.Module | None = None

    def quantise(self) -> None:
        if not self.bnb_quantized:
            options = self.compress_statistics, self.quant_type, self.quant_storage
            self.requires_grad = False
            self.data, state = quantize_4bit(self.data, *options)
            self._keep(state)

    def _keep(self, state: QuantState) -> None:
        self.quant_state, self.bnb_quantized = state, True
        if self.module is not None:  # FSDP replaces the parameter with a plain tensor
            vars(self.module)["quant_state"] = state

    @classmethod
    def from_prequantized(
        cls,
        data: Tensor,
        quantized_stats: dict[str, Tensor],
        requires_grad: bool = False,
        device: torch.types.Device = "cuda",
        **options: Any,
    ) -> "Params4bit":
        state = QuantState.from_dict(quantized_stats, device)
        options |= {"quant_type": state.quant_type, "quant_storage": data.dtype}
        weights = cls(data.to(device), requires_grad, **options)
        weights._keep(state)
        return weights


class Linear4bit(nn.Linear):
    """Stands in for bitsandbytes' 4-bit layer. Each pass dequantises the weights and multiplies."""

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        device: torch.types.Device = None,
        **options: object,
    ) -> None:
        if (name := options.get("quant_type", "fp4")) not in ("fp4", "nf4"):
            problem, fix = f"bitsandbytes has no quant_type {name!r}", 'take "nf4" or "fp4"'
            raise refusal(problem, "quantize_4bit", kind=Kind.SETUP, fix=fix, error_type=ValueError)
        super().__init__(input_features, output_features, bias, device)
        self.weight = Params4bit(self.weight, False, module=self, **options)
        self.compute_dtype, self.quant_state = compute_dtype, None

    def _state(self) -> QuantState | None:
        return getattr(self.weight, "quant_state", None) or self.quant_state

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if state := self._state():
            destination.update({f"{prefix}weight.{n}": t for n, t in state.as_dict().items()})

    def forward(self, x: Tensor) -> Tensor:
        if (state := self._state()) is None:
            problem, fix = "a 4-bit layer ran before it was quantised", "move it with .cuda() first"
            raise refusal(problem, "linear", kind=Kind.SETUP, fix=fix, error_type=AssertionError)
        dequantise = functools.partial(dequantize_4bit, self.weight.data, state)
        result = Product.apply(x.to(self.compute_dtype or x.dtype), dequantise)
        return (result if self.bias is None else result + self.bias.to(result.dtype)).to(x.dtype)
