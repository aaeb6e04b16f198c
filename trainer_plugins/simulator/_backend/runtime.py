"""Implements `torch.sim`, the counterpart of `torch.cuda`. All work is synchronous."""

import types

import torch

from trainer_plugins._core.cards import ANY_CARD, Card
from trainer_plugins._core.notes import note

from .. import _made_up as made_up
from .._state import NAME, index_in, machine
from .memory import resolve
from .randomness import *  # noqa: F403
from .statistics import *  # noqa: F403
from .streams import *  # noqa: F403


def is_available() -> bool:
    return machine.devices > 0


def is_initialized() -> bool:
    """Until then, a device mesh chooses this rank's device by itself."""
    return machine.is_initialised


def _is_in_bad_fork() -> bool:
    return machine.forked


def device_count() -> int:
    return machine.devices


def current_device() -> int:
    return machine.current


def set_device(device: torch.types.Device) -> None:
    index = index_in(device)
    if index is not None and index >= 0:
        machine.current = resolve(torch.device(NAME, index)).index


def exchange_device(device: torch.types.Device) -> int:
    previous = machine.current
    set_device(device)
    return previous


class device:
    """Makes a device current inside a `with` block."""

    def __init__(self, device: torch.types.Device) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._previous = exchange_device(self._device)

    def __exit__(self, *exception: object) -> None:
        set_device(self._previous)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


init = ipc_collect = set_per_process_memory_fraction = _do_nothing
reset_accumulated_memory_stats = set_sync_debug_mode = _do_nothing


def utilization(device: torch.types.Device = None) -> int:
    return 0


def get_amp_supported_dtype() -> list[torch.dtype]:
    """CUDA's autocast casts to any of these. Jobs ask for float32 to widen a part of a model."""
    return [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    if including_emulation and not machine.card.is_ampere_or_later:
        note(f"the {machine.card.name} only emulates bfloat16, which is slow")
    return including_emulation or machine.card.is_ampere_or_later


def is_tf32_supported() -> bool:
    return machine.card.is_ampere_or_later


def _card() -> Card:
    if machine.card is ANY_CARD:
        made_up.give(made_up.CARD)
    return machine.card


def get_device_name(device: torch.types.Device = None) -> str:
    return _card().name


def get_device_capability(device: torch.types.Device = None) -> tuple[int, int]:
    return _card().capability


class _Properties(types.SimpleNamespace):
    """The class is ours, so that a property which it lacks counts as a gap in the simulator."""


def get_device_properties(device: torch.types.Device = None) -> _Properties:
    major, minor = get_device_capability()
    return _Properties(
        name=get_device_name(),
        major=major,
        minor=minor,
        total_memory=machine.card.memory,
        # The rest are an A100's.
        **{"multi_processor_count": 108, "max_threads_per_multi_processor": 2048, "warp_size": 32},
        **{"memory_clock_rate": 1_593_000, "memory_bus_width": 5120, "clock_rate": 1_410_000},
        **{"L2_cache_size": 40 * 2**20, "regs_per_multiprocessor": 65536, "is_integrated": 0},
        **{"shared_memory_per_block": 49152, "shared_memory_per_multiprocessor": 167_936},
    )
