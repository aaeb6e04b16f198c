"""Disguises the simulated devices as CUDA's, for a script that says "cuda".

A torch function mode translates the device in each call, and `torch.cuda` gets the simulator's
functions. torch's own code is still told the truth, or it would call a CUDA library that is not
there.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import MethodWrapperType, ModuleType
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.foreign import Function, Method
from trainer_plugins._core.frames import calling_package
from trainer_plugins._core.notes import detail
from trainer_plugins._core.patching import Patches

from . import _made_up as made_up
from . import _private as private
from ._backend import randomness, runtime, streams
from ._backend.collectives import BACKEND
from ._backend.native_hooks import mark_pinned
from ._faults import notice, noticing, refusal
from ._legacy_types import host_type_for, real_type, stand_in_for_legacy_types
from ._memory.host import with_blanks_on_the_host
from ._reentry import Reentry
from ._state import NAME, add_uncertainty, device_of, machine

_RUNTIME_NAMES = """
    current_device set_device device synchronize init empty_cache ipc_collect
    set_per_process_memory_fraction initial_seed manual_seed manual_seed_all
    get_rng_state get_rng_state_all
    set_rng_state set_rng_state_all memory_allocated max_memory_allocated memory_reserved
    max_memory_reserved memory_stats memory_summary mem_get_info reset_peak_memory_stats
    reset_max_memory_allocated reset_accumulated_memory_stats is_bf16_supported get_device_name
    get_device_capability get_device_properties Event Stream stream current_stream default_stream
    set_stream is_current_stream_capturing utilization set_sync_debug_mode is_tf32_supported
"""
_MOVES = ("to", "_parse_to", "type")  # These may get a device's name by position.
_TO, _CUDA = torch.Tensor.to, torch.Tensor.cuda
_STORAGES_DEVICE = inspect.getattr_static(torch.UntypedStorage, "device").__get__


def translate(device: object) -> Any:
    """The simulated device for a CUDA device, with its index, and any other value as it is."""
    if isinstance(device, str) and device.partition(":")[0] in ("cuda", NAME):
        device = torch.device(device)
    if isinstance(device, torch.device) and device.type in ("cuda", NAME):
        return torch.device(NAME, machine.current if device.index is None else device.index)
    return device


def disguised(device: torch.device) -> torch.device:
    return torch.device("cuda", device.index) if device.type == NAME else device


class _Disguise(TorchFunctionMode):
    """Translates each "cuda" in a torch call's arguments into the simulated device."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        if type(func) is MethodWrapperType and len(args) == 1:  # half of all calls, as `x.shape`
            return func(args[0])
        if not _REENTRY.covered.issuperset(types):
            _REENTRY.cover(types)
        if func is _CUDA:
            return _cuda(*args, **kwargs or {})
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return func(args[0]).replace(NAME, "cuda")
        if func is torch.device and args and type(args[0]) is int and calling_package() != "torch":
            return torch.device("cuda", args[0])
        if len(args) > 1 and (
            type(args[-1]) is torch.device or getattr(func, "__name__", "") in _MOVES
        ):
            if func is torch.Tensor.type and (host_type := host_type_for(args[1])):
                return _cuda(args[0].to(host_type.dtype))
            args = tuple(translate(real_type(arg)) for arg in args)
        run = with_blanks_on_the_host(func, args) if machine.full_size else func
        try:
            if not kwargs:
                return run(*args)
            if "device" in kwargs and func is not torch.device:
                kwargs = kwargs | {"device": translate(kwargs["device"])}
            if kwargs.get("pin_memory"):
                return mark_pinned(run(*args, **kwargs | {"pin_memory": False}))
            return run(*args, **kwargs)
        except Exception as error:
            notice(error, (*args, *(kwargs or {}).values()))
            raise


def _shown_device(real_device: Callable[[Any], torch.device], owner: object) -> torch.device:
    with private.without_modes():
        device = real_device(owner)
    if device.type != NAME:
        return device
    caller = sys._getframe(1)
    if caller.f_code.co_name == "device" and caller.f_back:  # a subclass's own property
        caller = caller.f_back
    knows = caller.f_globals.get("__name__", "").startswith(("torch.", "trainer_plugins."))
    return device if knows else torch.device("cuda", device.index)


def _as_shown(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    device = original(*args, **kwargs)
    is_torch = sys._getframe(2).f_globals.get("__name__", "").startswith("torch.")
    return device if is_torch or device is None else disguised(device)


def _printed(original: Callable[..., str], *args: object, **kwargs: object) -> str:
    return original(*args, **kwargs).replace(f"device='{NAME}:", "device='cuda:")


def _cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **rest: Any) -> Any:
    device = f"cuda:{device}" if isinstance(device, int) else device or "cuda"
    return _TO(tensor, translate(device), non_blocking=non_blocking, **rest)


def _is_asked_by_torch() -> bool:
    """torch itself must know the truth, or it would call into a CUDA library that is not there."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith("torch.")


def _count() -> int:
    made_up.give(made_up.COUNT)
    return machine.devices


def _stand_in(name: str) -> object:
    """Each a new object: Dynamo indexes torch's functions by identity, and refuses duplicates."""
    value = getattr(runtime, name)
    return value if name in ("device", "Event", "Stream") else functools.partial(value)


def _type_for(device_type: object) -> object:
    """Autocast also takes a device's whole name, such as "cuda:0"."""
    is_cuda = isinstance(device_type, str) and device_type.partition(":")[0] == "cuda"
    return NAME if is_cuda else device_type


def _translating(name: str, position: int, *, type_only: bool = False) -> Function:
    def convert(device: object) -> object:
        if type_only:
            return _type_for(device)
        return translate(device)

    def around(original: Function, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], convert(args[position]), *args[position + 1 :])
        elif name in kwargs or type_only:  # where a device type is optional, it is CUDA
            kwargs[name] = convert(kwargs.get(name, "cuda"))
        return original(*args, **kwargs)

    return around


def _set_device(original: Function, device: torch.types.Device) -> None:
    named = torch.device(device) if isinstance(device, str | torch.device) else None
    if named is not None and named.index is None:
        raise refusal(
            f"Expected a torch.device with a specified index or an integer, but got:{named}",
            "set_device",
            kind=Kind.SETUP,
            fix="give it the GPU's number, such as the local rank",
            error_type=ValueError,
        )
    original(device)


def _autocast_query(original: Function, device_type: str = "cuda") -> object:
    return original(_type_for(device_type))


def _autocast_setting(original: Function, *args: object) -> object:
    """With no device type before the value, it is CUDA's."""
    return original(_type_for(args[0]) if len(args) > 1 else NAME, args[-1])


def _restore_location(original: Function, storage: object, location: str) -> object:
    return original(storage, str(translate(location)))


def _location_tag(original: Callable[..., str], storage: object) -> str:
    return original(storage).replace(NAME, "cuda")  # so that the file loads as a GPU's would


_DISGUISE = _Disguise()
_REENTRY = Reentry(_DISGUISE)


def disguise_as_cuda(patches: Patches) -> None:
    patches.enter(_DISGUISE)
    patches.enter_in_new_threads(lambda: _DISGUISE)
    private.wrap_backward(patches, functools.partial(_REENTRY.run, noticing))
    _REENTRY.install(patches)
    private.wrap_wrapper_subclasses(patches, _make_a_wrapper)

    for name in _RUNTIME_NAMES.split():
        for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
            if hasattr(module, name):
                patches.set(module, name, _stand_in(name))
    patches.set(torch, "Stream", streams.Stream)  # only here, since Dynamo needs the real one
    default_generator = functools.partial(randomness.generator_on, kind=randomness.DefaultGenerator)
    generators = tuple(map(default_generator, range(machine.devices)))
    patches.set(torch.cuda, "default_generators", generators)
    for name in ("is_available", "is_initialized"):
        patches.set(torch.cuda, name, lambda: not _is_asked_by_torch())
    patches.set(torch.cuda, "device_count", lambda: 0 if _is_asked_by_torch() else _count())
    is_cuda = property(lambda owner: owner.device.type == NAME and not _is_asked_by_torch())
    for owner, real_device in (torch.Tensor, device_of), (torch.UntypedStorage, _STORAGES_DEVICE):
        patches.set(owner, "is_cuda", is_cuda)
        patches.set(owner, "device", property(functools.partial(_shown_device, real_device)))
    patches.wrap(torch.Tensor, "__repr__", _printed)
    patches.wrap(torch.accelerator, "current_accelerator", _as_shown)
    patches.wrap(torch, "get_default_device", _as_shown)
    patches.wrap(randomness.DeviceGenerator, "device", _as_shown)
    patches.wrap(streams.Stream, "device", _as_shown)
    private.wrap_device_index(patches, _translating("device", 0))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patches.set(torch.cuda.nvtx, name, lambda *args: 0)
    for name in ("start", "stop"):
        patches.set(torch.cuda.profiler, name, lambda: None)
    private.offer_cublas_workspaces(patches)
    stand_in_for_legacy_types(patches)

    patches.wrap(torch.autocast, "__init__", _translating("device_type", 1, type_only=True))
    patches.wrap(torch.amp.GradScaler, "__init__", _translating("device", 1, type_only=True))
    private.wrap_custom_cast(patches, _translating("device_type", 1, type_only=True))
    patches.wrap(torch.cuda, "set_device", _set_device)
    if hasattr(torch.jit, "load"):  # torch 2.16 has dropped TorchScript's public names.
        patches.wrap(torch.jit, "load", _translating("map_location", 1))
    patches.wrap(torch, "is_autocast_enabled", _autocast_query)
    patches.wrap(torch, "get_autocast_dtype", _autocast_query)
    patches.wrap(torch, "set_autocast_enabled", _autocast_setting)
    patches.wrap(torch, "set_autocast_dtype", _autocast_setting)
    patches.set(torch, "get_autocast_gpu_dtype", lambda: torch.get_autocast_dtype(NAME))
    patches.wrap(torch.serialization, "default_restore_location", _restore_location)
    patches.wrap(torch.serialization, "location_tag", _location_tag)
    private.wrap_default_device(patches, _translating("device", 1))
    patches.wrap(DeviceMesh, "__init__", _translating("device_type", 1, type_only=True))
    patches.wrap(torch.nn.Module, "to", _translating("device", 1))
    patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", _construct_ddp)
    patches.when_imported("torch.distributed.fsdp", functools.partial(_disguise_fsdp, patches))
    patches.wrap(torch.distributed, "get_backend", _shown_backend)
    patches.wrap(torch, "compile", functools.partial(_compile_nothing, patches))


def _make_a_wrapper(original: Function, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    _REENTRY.cover([cls])  # A subclass with no `__torch_function__` is never named to the mode.
    return _translating("device", 7)(original, cls, *args, **kwargs)


def _shown_backend(original: Method, *args: object, **kwargs: object) -> object:
    """A job may choose the device for its collectives by this name."""
    name = original(*args, **kwargs)
    return "nccl" if name == BACKEND and calling_package() != "torch" else name


def _compile_nothing(
    patches: Patches, original: Function, *args: object, **kwargs: object
) -> object:
    """Keep torch.compile's wrappers but trace nothing: Dynamo would see through the disguise."""
    detail("torch.compile runs eagerly, without Inductor")
    add_uncertainty("torch.compile is counted as eager code, which often holds more")
    patches.enter(torch.compiler.set_stance("force_eager"))
    return original(*args, **kwargs | {"backend": "eager", "mode": None, "options": None})


def _disguise_fsdp(patches: Patches, fsdp: ModuleType) -> None:
    patches.wrap(fsdp.FullyShardedDataParallel, "__init__", _translating("device_id", 10))


def _construct_ddp(original: Callable[..., None], *args: object, **kwargs: Any) -> None:
    if kwargs.get("device_ids"):
        kwargs["device_ids"] = list(map(translate, kwargs["device_ids"]))
    if "output_device" in kwargs:
        kwargs["output_device"] = translate(kwargs["output_device"])
    original(*args, **kwargs)
