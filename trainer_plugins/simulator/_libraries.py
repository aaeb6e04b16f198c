"""Makes accelerate, transformers and safetensors take the simulated device for a GPU."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._notes import note
from .._patching import Patches
from ._collectives import BACKEND
from ._cuda import translate
from ._state import NAME, machine


def adapt_libraries(patches: Patches, device: torch.device) -> None:
    patches.set_environment("ACCELERATE_TORCH_DEVICE", str(device))
    patches.set_environment("USE_HUB_KERNELS", "0")  # they reject a device type they do not know
    _forget_accelerate_state()
    patches.on_undo(_forget_accelerate_state)
    for module, adapt in {
        "accelerate.state": _adapt_state,
        "accelerate.accelerator": _adapt_accelerator,
        "transformers.training_args": _adapt_arguments,
        "transformers.modeling_utils": _adapt_models,
        "safetensors": _adapt_safetensors,
    }.items():
        patches.when_imported(module, functools.partial(adapt, patches))


def _forget_accelerate_state() -> None:
    """Its singletons hold the device of whichever Accelerator came first."""
    for name in ("AcceleratorState", "PartialState"):
        if singleton := getattr(sys.modules.get("accelerate.state"), name, None):
            singleton._shared_state.clear()


def _adapt_state(patches: Patches, state: Any) -> None:
    # Left alone, accelerate sees no accelerator that it knows, and each rank runs on its own.
    def prepare_backend(
        original: Callable[..., Any], self: Any, cpu: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        if cpu:
            self.device = torch.device("cpu")
        elif "LOCAL_RANK" in os.environ:
            machine.current = self.device.index
            asked = args[1] if len(args) > 1 else kwargs.get("backend")
            return asked or BACKEND, state.DistributedType.MULTI_GPU
        return original(self, cpu, *args, **kwargs)

    if hasattr(getattr(state, "PartialState", None), "_prepare_backend"):
        patches.wrap(state.PartialState, "_prepare_backend", prepare_backend)


def _adapt_accelerator(patches: Patches, module: Any) -> None:
    # Older versions allow fp16 only on device types that they list.
    def construct(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with Patches() as while_constructing:
            while_constructing.set(module.Accelerator, "device", property(_as_cuda))
            original(*args, **kwargs)

    patches.wrap(module.Accelerator, "__init__", construct)


def _as_cuda(accelerator: Any) -> torch.device:
    device: torch.device = accelerator.state.device
    return torch.device("cuda", device.index) if device.type == NAME else device


def _adapt_arguments(patches: Patches, module: Any) -> None:
    arguments = module.TrainingArguments

    def device(self: Any) -> torch.device:
        chosen = translate(stock_device.fget(self))
        if not hasattr(self, "distributed_state") and not self.no_cuda and chosen.type == "cpu":
            return torch.device(NAME, machine.current)  # older than accelerate's part in it
        return chosen

    # With two devices in sight, Trainer would choose nn.DataParallel.
    def n_gpu(self: Any) -> int:
        return min(stock_n_gpu.fget(self), 1)

    stock_device, stock_n_gpu = arguments.device, arguments.n_gpu
    patches.set(arguments, "device", property(device))
    patches.set(arguments, "n_gpu", property(n_gpu))
    for name in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
        if hasattr(module, name):
            patches.set(module, name, lambda: True)


def _simulable_attention(implementation: Any) -> Any:
    if not any(kind in str(implementation) for kind in ("flash", "flex")):
        return implementation
    note(f"attn_implementation={implementation!r} runs as SDPA")
    return "sdpa"


def _adapt_models(patches: Patches, module: Any) -> None:
    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if "attn_implementation" in kwargs:
            kwargs["attn_implementation"] = _simulable_attention(kwargs["attn_implementation"])
        if isinstance(device_map := kwargs.get("device_map"), dict):
            kwargs["device_map"] = {name: _index(place) for name, place in device_map.items()}
        elif device_map is not None:
            kwargs["device_map"] = translate(device_map)
        return original(*args, **kwargs)

    def adjust(
        original: Callable[..., Any],
        model: Any,
        attn_implementation: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        return original(model, _simulable_attention(attn_implementation), *args, **kwargs)

    patches.wrap(module.PreTrainedModel, "from_pretrained", load)
    if hasattr(module.PreTrainedModel, "_check_and_adjust_attn_implementation"):
        patches.wrap(module.PreTrainedModel, "_check_and_adjust_attn_implementation", adjust)


def _index(device: Any) -> Any:
    device = translate(device)
    return device.index if getattr(device, "type", None) == NAME else device


class _SafeOpen:
    """Reads on the host and uploads: safetensors accepts only device names that it knows."""

    def __init__(self, file: Any, device: Any) -> None:
        self._file, self._device = file, device

    def __enter__(self) -> "_SafeOpen":
        self._file.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._file[index].to(self._device)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._file.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor.to(self._device) for name, tensor in self._file.get_tensors().items()}

    def get_slice(self, name: str) -> "_SafeOpen":
        return _SafeOpen(self._file.get_slice(name), self._device)


def _adapt_safetensors(patches: Patches, module: Any) -> None:
    def safe_open(filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
        if device is None or str(device) == "cpu":
            return stock(filename, framework, "cpu", **kwargs)
        return _SafeOpen(stock(filename, framework, "cpu", **kwargs), translate(device))

    def rebind(old: Any, new: Any) -> None:
        for holder in list(sys.modules.values()):  # it is imported by name everywhere
            if getattr(holder, "__dict__", {}).get("safe_open") is old:
                vars(holder)["safe_open"] = new

    stock = module.safe_open
    rebind(stock, safe_open)
    patches.on_undo(rebind, safe_open, stock)
