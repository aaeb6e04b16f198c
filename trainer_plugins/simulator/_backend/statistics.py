"""Implements `torch.cuda.memory_allocated()` and its kin. Only `--gpu` tracks memory."""

import collections

import torch

from trainer_plugins._core.cards import in_gib

from .. import _made_up as made_up
from .._memory.meter import Gpu
from .._state import index_in, machine

__all__ = [
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    *("reset_max_memory_allocated", "reset_peak_memory_stats", "empty_cache"),
    *("mem_get_info", "memory_stats", "memory_summary"),
]


def _gpu(device: torch.types.Device) -> Gpu:
    if machine.tracker is None:
        made_up.give(made_up.MEMORY)
        gpu = Gpu(machine.card.memory)
        if machine.is_initialised:  # With figures of 0, a job that logs their ratio would fail.
            gpu.allocator.allocate(1)
            _reset_peaks(gpu)
        return gpu
    index = index_in(device)
    return machine.tracker.gpu(machine.current if index is None else index)


def memory_allocated(device: torch.types.Device = None) -> int:
    return _gpu(device).allocator.allocated


def max_memory_allocated(device: torch.types.Device = None) -> int:
    return _gpu(device).most_allocated


def memory_reserved(device: torch.types.Device = None) -> int:
    return _gpu(device).allocator.reserved


def max_memory_reserved(device: torch.types.Device = None) -> int:
    return _gpu(device).most_reserved


def reset_peak_memory_stats(device: torch.types.Device = None) -> None:
    _reset_peaks(_gpu(device))


def _reset_peaks(gpu: Gpu) -> None:
    gpu.most_allocated, gpu.most_reserved = gpu.allocator.allocated, gpu.allocator.reserved


reset_max_memory_allocated = reset_peak_memory_stats


def empty_cache() -> None:
    if machine.tracker:
        for index in list(machine.tracker.gpus):
            _gpu(index).allocator.empty_cache()


def mem_get_info(device: torch.types.Device = None) -> tuple[int, int]:
    capacity = machine.tracker.capacity if machine.tracker else machine.card.memory
    return max(capacity - memory_reserved(device), 0), machine.card.memory


def memory_stats(device: torch.types.Device = None) -> dict[str, int]:
    stats: dict[str, int] = collections.defaultdict(int)
    for kind in ("allocated", "active", "reserved"):
        is_reserved = kind == "reserved"
        now = (memory_reserved if is_reserved else memory_allocated)(device)
        peak = (max_memory_reserved if is_reserved else max_memory_allocated)(device)
        stats.update({f"{kind}_bytes.all.current": now, f"{kind}_bytes.all.peak": peak})
    return stats


def memory_summary(device: torch.types.Device = None, abbreviated: bool = False) -> str:
    if machine.tracker is None:
        return "The simulator tracks memory only under `check --gpu`."
    return "\n".join(f"{name}: {in_gib(size)}" for name, size in memory_stats(device).items())
