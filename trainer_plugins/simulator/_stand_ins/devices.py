"""Makes accelerate and transformers take the simulated device for a GPU."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from trainer_plugins._core.foreign import Function, TrainingArguments
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.ranks import local_rank
from trainer_plugins._core.stand_ins import FROM_PRETRAINED, StandIn
from trainer_plugins._core.upstream import PREPARE_BACKEND, SHARED_STATE

from .._backend.collectives import BACKEND
from .._backend.runtime import is_bf16_supported
from .._disguise import disguised, translate
from .._state import NAME, machine


def forget_accelerate_state() -> None:
    """Its singletons hold the device of whichever Accelerator came first."""
    for name in ("AcceleratorState", "PartialState"):
        if singleton := getattr(sys.modules.get("accelerate.state"), name, None):
            getattr(singleton, SHARED_STATE).clear()


def _prepare_backend(
    original: Function, state: Any, cpu: bool = False, *args: object, **kwargs: object
) -> object:
    """Left alone, accelerate sees no accelerator that it knows, and each rank runs on its own."""
    from accelerate import DistributedType

    if cpu:
        state.device = torch.device("cpu")
    elif (index := local_rank()) is not None:
        # A rank that `notebook_launcher` has forked has inherited the device of its parent.
        state.device, machine.current = torch.device(state.device.type, index), index
        asked = args[1] if len(args) > 1 else kwargs.get("backend")
        return asked or BACKEND, DistributedType.MULTI_GPU
    return original(state, cpu, *args, **kwargs)


def _construct_accelerator(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    """Older versions allow fp16 only on device types that they list."""
    from accelerate import Accelerator

    with Patches() as while_constructing:
        while_constructing.set(Accelerator, "device", property(_as_cuda))
        original(*args, **kwargs)


def _as_cuda(accelerator: Any) -> torch.device:
    return disguised(accelerator.state.device)


def _device(original: Callable[[object], torch.device], args: TrainingArguments) -> torch.device:
    chosen = original(args)
    if not hasattr(args, "distributed_state") and not args.no_cuda and chosen.type == "cpu":
        return torch.device(NAME, machine.current)  # transformers 4.28 and older choose alone
    return chosen


def _gpu_count(original: Callable[[object], int], args: object) -> int:
    # With two devices in sight, Trainer uses nn.DataParallel. Most scripts never meet that.
    return original(args) if machine.offers_data_parallel else min(original(args), 1)


def _has_bfloat16(original: Callable[[], bool]) -> bool:
    return is_bf16_supported()


def _has_tf32(original: Callable[[], bool]) -> bool:
    return machine.card.is_ampere_or_later


def _load(original: Function, *args: object, **kwargs: Any) -> object:
    if isinstance(device_map := kwargs.get("device_map"), dict):
        kwargs["device_map"] = {name: _index(place) for name, place in device_map.items()}
    elif device_map is not None:
        kwargs["device_map"] = translate(device_map)
    return original(*args, **kwargs)


def _index(device: torch.types.Device) -> object:
    device = translate(device)
    return device.index if getattr(device, "type", None) == NAME else device


_ARGUMENTS = "transformers.training_args"
STAND_INS = (
    StandIn(PREPARE_BACKEND, _prepare_backend, is_optional=True),
    StandIn("accelerate.accelerator:Accelerator.__init__", _construct_accelerator),
    StandIn(f"{_ARGUMENTS}:TrainingArguments.device", _device),
    StandIn(f"{_ARGUMENTS}:TrainingArguments.n_gpu", _gpu_count),
    StandIn(f"{_ARGUMENTS}:is_torch_bf16_gpu_available", _has_bfloat16, is_optional=True),
    StandIn(f"{_ARGUMENTS}:is_torch_tf32_available", _has_tf32, is_optional=True),
    StandIn(FROM_PRETRAINED, _load),
)
