"""Makes device tensors over host memory, and host tensors over the same bytes."""

import functools
import os
from typing import Any

import torch

from trainer_plugins._core.foreign import Function
from trainer_plugins._core.patching import Patches

from .. import _private as private
from .._memory.blanks import Layout, blank_storage, is_worth_a_blank
from .._state import NAME, SimulatorError, device_of, machine

HOST = torch.device("cpu")
_LARGE = 2**26  # elements


@functools.cache
def _template(device: torch.device, dtype: torch.dtype, is_inference: bool = False) -> torch.Tensor:
    """An alias of it is an inference tensor if it is one itself, whatever the mode is by then."""
    with torch.inference_mode(is_inference):
        host = torch.empty(1, dtype=dtype, device=HOST)
        return host if device == HOST else private.relabelled(host, device.index)


def _new_tensor(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """`.data` gives it a version counter of its own, which an alias would share with all others."""
    template = _template(device, dtype, torch.is_inference_mode_enabled())
    return private.make_alias(torch.Tensor, template.data)


def resolve(device: torch.device) -> torch.device:
    """The simulated device with its index."""
    index = machine.current if device.index is None else device.index
    if index >= machine.devices:
        raise SimulatorError(
            f"invalid device ordinal: device {index} was asked for, but {machine.devices} are "
            "simulated. Simulate more with `devices=` or `--devices`."
        )
    if not machine.is_initialised:
        machine.is_initialised, machine.visible = True, os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return torch.device(NAME, index)


def _device_storage(memory: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    storage = private.storage_at(memory.data_ptr(), device, memory.nbytes())
    storage.host = memory  # owns the bytes
    if machine.tracker is not None:
        machine.tracker.track(memory, device.index)
    return storage


def announce_a_large_tensor(like: torch.Tensor, dtype: torch.dtype | None = None) -> None:
    """Asks for room before the host fills a large tensor of that shape with values."""
    is_filled = machine.require_room is not None and not machine.blank_from
    if is_filled and like.layout == torch.strided and like.numel() >= _LARGE:
        machine.require_room(like.numel() * (dtype or like.dtype).itemsize)  # type: ignore[misc]


def _host_memory(size: int) -> torch.UntypedStorage:
    is_large = is_worth_a_blank(size)
    return blank_storage(size) if is_large else torch.UntypedStorage(size, device=HOST)


def _host_storage(storage: Any) -> torch.UntypedStorage:
    try:
        return storage.host
    except AttributeError:  # C++ made it around a pointer, as serialization does
        return private.storage_at(storage.data_ptr(), HOST, storage.nbytes())


def _point(tensor: torch.Tensor, storage: object, like: torch.Tensor) -> torch.Tensor:
    # A lazy module's parameter has a size, but its `shape` raises.
    private.set_storage(tensor, storage, like.storage_offset(), like.size(), like.stride())
    if like.is_conj() or like.is_neg():
        private.copy_lazy_bits(like, tensor)
    return tensor


def rebind(tensor: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    """Point a device tensor at a host tensor's memory."""
    return _point(tensor, _device_storage(host.untyped_storage(), device_of(tensor)), host)


def on_device(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A device tensor over the same bytes."""
    if host.is_sparse:
        parts = (on_device(part, device) for part in private.sparse_parts(host))
        with Patches() as patches:  # torch makes a sparse tensor on the current device
            patches.set(machine, "current", device.index)
            return private.sparse_like(host, *parts)
    if host.layout != torch.strided:
        raise SimulatorError(f"{host.layout} tensors cannot be simulated: use .to_sparse_coo().")
    if host.is_nested:
        return private.nested_like(host, on_device(host.values(), device))
    return rebind(_new_tensor(device, host.dtype), host)


def holds_a_blank(tensor: torch.Tensor) -> bool:
    """Whether a dense device tensor has no values."""
    return hasattr(getattr(tensor.untyped_storage(), "host", None), "blank")


def over(memory: torch.UntypedStorage, device: torch.device, layout: Layout) -> torch.Tensor:
    """A device tensor over a host storage."""
    tensor = _new_tensor(device, layout.dtype)
    private.set_storage(tensor, _device_storage(memory, device), 0, layout.shape, layout.stride)
    return tensor


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A host tensor over the same bytes."""
    if tensor.is_cpu or tensor.is_meta:
        return tensor
    if tensor.is_sparse:
        return private.sparse_like(tensor, *map(on_host, private.sparse_parts(tensor)))
    if tensor.is_nested:
        return private.nested_like(tensor, on_host(tensor.values()))
    host = private.make_alias(torch.Tensor, _template(HOST, tensor.dtype))
    return _point(host, _host_storage(tensor.untyped_storage()), tensor)


def route_around_the_allocator(patches: Patches) -> None:
    """A Python backend has no C++ allocator, and asking for it is a segfault."""
    storage_class: Any = torch.UntypedStorage

    def construct(cls: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type == "meta":
            return construct_stock(cls, *args, **kwargs)
        device = torch.empty(0, device=device).device
        if device.type != NAME:
            return construct_stock(cls, *args, **kwargs)
        if len(args) == 1 and type(args[0]) is int:
            return _device_storage(_host_memory(args[0]), device)
        return _device_storage(construct_stock(cls, *args, device=HOST), device)

    def new(original: Function, storage: torch.UntypedStorage) -> Any:
        is_ours = storage.device.type == NAME
        return storage_class(device=storage.device) if is_ours else original(storage)

    def resize(original: Function, storage: Any, size: int) -> Any:
        if hasattr(storage, "blank"):
            private.swap_memory(storage, memory := blank_storage(size))
            storage.blank = memory.blank  # type: ignore[attr-defined]
            return storage
        if storage.device.type != NAME:
            return original(storage, size)
        memory, old = _host_memory(size), _host_storage(storage)
        if (shared := min(size, old.nbytes())) and not hasattr(memory, "blank"):
            memory[:shared].copy_(old[:shared])
        if machine.tracker is not None:  # so that it keeps its use
            vars(memory)["allocation"] = vars(old).pop("allocation", None)
        private.swap_memory(storage, _device_storage(memory, storage.device))
        storage.host = memory
        return storage

    def restore(memory: Any, location: str) -> Any:
        if not location.startswith(NAME):
            return None
        copy = _host_memory(memory.nbytes())
        copy = copy if hasattr(copy, "blank") else copy.copy_(memory)
        return _device_storage(copy, resolve(torch.device(location)))

    construct_stock = storage_class.__new__
    patches.set(storage_class, "__new__", staticmethod(construct))
    patches.wrap(storage_class, "new", new)
    patches.wrap(storage_class, "resize_", resize)
    torch.serialization.register_package(1, lambda storage: None, restore)
