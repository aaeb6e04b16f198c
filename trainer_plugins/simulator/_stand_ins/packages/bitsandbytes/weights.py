"""Holds what weights of four bits and of eight have in common."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer_plugins.simulator._memory.blanks import blank_storage
from trainer_plugins.simulator._memory.meter import Use
from trainer_plugins.simulator._state import machine

from .. import announce


def say() -> None:
    announce("bitsandbytes", "runs as plain layers and AdamW")


class Quantised(nn.Parameter):
    """As in bitsandbytes, the first `to()` that names a device quantises the weights."""

    def __new__(
        cls, data: Tensor | None = None, requires_grad: bool = False, **options: object
    ) -> Any:
        say()
        values = torch.empty(0) if data is None else data.data
        weights = super().__new__(cls, values, requires_grad)
        vars(weights).update(options)
        return weights

    def __deepcopy__(self, memo: dict[int, object]) -> "Quantised":
        return type(self)(self.data.clone(), self.requires_grad, **copy.deepcopy(vars(self), memo))

    def quantise(self) -> None:
        raise NotImplementedError

    def to(self, *args: Any, **kwargs: Any) -> Any:
        moved = self.data.to(*args, **kwargs)
        targets = (*args[:1], kwargs.get("device"))
        names_a_device = any(isinstance(t, str | int | torch.device | Tensor) for t in targets)
        if moved.is_meta != self.is_meta:
            return type(self)(moved, self.requires_grad, **vars(self))
        self.data = moved
        if names_a_device and not self.is_meta:
            self.quantise()
        return self

    def cuda(self, device: Any = None, *args: object, **kwargs: object) -> Any:
        return self.to("cuda" if device is None else device)


def blank(like: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """At full size: packed weights with no values, on the device of `like`."""
    size = count * dtype.itemsize
    storage = blank_storage(size) if like.is_cpu else torch.UntypedStorage(size, device=like.device)
    return as_weights(like.new_empty(0, dtype=dtype).set_(storage))


def as_weights(tensor: Tensor) -> Tensor:
    if machine.full_size:
        machine.full_size.label([tensor], Use.WEIGHTS)
    return tensor


class Product(torch.autograd.Function):
    """As in bitsandbytes, backward dequantises again, and nothing is kept for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dequantise: Callable[[], Tensor]) -> Tensor:
        ctx.dequantise = dequantise
        return x @ dequantise().to(x.dtype).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.dequantise().to(gradient.dtype), None
