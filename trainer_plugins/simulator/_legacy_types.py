"""Stands in for the old tensor types, such as `torch.cuda.FloatTensor`, which bypass all modes."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from trainer_plugins._core.patching import Patches

from ._faults import noticing, refusal

_NAMES = "Float Double Half BFloat16 Long Int Short Char Byte Bool"
_CUDA_TYPE = re.compile(r"torch\.cuda\.(\w+)")
_NEW = torch.Tensor.__new__


class _CudaType(type):
    """Stands in for torch.cuda.FloatTensor and its kin, which go straight to the CUDA library."""

    dtype: torch.dtype

    def __call__(cls, *args: Any, device: torch.types.Device = None) -> object:
        if len(args) != 1 or not torch.is_tensor(args[0]):
            return getattr(torch, cls.__name__)(*args).cuda(device)
        if isinstance(args[0], cls):
            return args[0].view_as(args[0])
        message = f"expected a tensor of type torch.cuda.{cls.__name__}, but got {args[0].type()}"
        fix = "this constructor converts nothing: use .to(device, dtype)"
        raise refusal(message, cls.__name__, fix=fix, error_type=TypeError)

    def __instancecheck__(cls, value: object) -> bool:
        return torch.is_tensor(value) and value.is_cuda and value.dtype == cls.dtype


class _HostType(type):
    """Stands in for torch.LongTensor and its kin, whose refusals no torch function mode sees."""

    real: Any

    def __call__(cls, *args: object, **kwargs: object) -> object:
        return noticing(cls.real, *args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.real)

    def __getattr__(cls, name: str) -> object:
        return getattr(cls.real, name)


def real_type(value: object) -> Any:
    return value.real if type(value) is _HostType else value


def host_type_for(value: object) -> Any:
    """Takes a CUDA type or its name, and returns None for anything else."""
    match = _CUDA_TYPE.search(str(value))
    return match and getattr(torch, match[1])


def stand_in_for_legacy_types(patches: Patches) -> None:
    for name in (f"{kind}Tensor" for kind in _NAMES.split()):
        real = getattr(torch, name)
        members = {"__module__": "torch.cuda", "dtype": real.dtype, "is_cuda": True}
        patches.set(torch.cuda, name, _CudaType(name, (), members))
        patches.set(torch, name, _HostType(name, (), {"__module__": "torch", "real": real}))
    set_default = functools.partial(_set_default_tensor_type, patches.enter(Patches()))
    patches.wrap(torch, "set_default_tensor_type", set_default)


def _set_default_tensor_type(
    constructor: Patches, original: Callable[[object], None], t: object
) -> None:
    """Unlike a default device, a default type also applies to `torch.Tensor(...)`."""
    host_type = host_type_for(t)
    torch.set_default_device("cuda" if host_type else None)
    constructor.undo()
    if host_type:
        constructor.set(torch.Tensor, "__new__", staticmethod(_new_on_the_device))
    original(real_type(host_type or t))


def _new_on_the_device(cls: type[torch.Tensor], *args: object, **kwargs: object) -> torch.Tensor:
    tensor = _NEW(cls, *args, **kwargs)
    return tensor if kwargs or any(map(torch.is_tensor, args)) else tensor.cuda()
