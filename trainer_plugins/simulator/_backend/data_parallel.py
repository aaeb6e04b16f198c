"""Replaces the copies that nn.DataParallel makes in C++. Its replicas and checks stay torch's."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.cuda.comm
from torch import Tensor
from torch.nn.parallel import comm

from trainer_plugins._core.patching import Patches

from .. import _private as private
from .._state import NAME


def stand_in_for_peer_copies(patches: Patches) -> None:
    for module in (comm, torch.cuda.comm):
        patches.set(module, "broadcast", _broadcast)
        patches.set(module, "broadcast_coalesced", _broadcast_all)
        patches.set(module, "scatter", _scatter)
        patches.set(module, "gather", _gather)
    private.forget_copy_streams(patches)


def _device(place: Any) -> torch.device:
    if place in (-1, "cpu", torch.device("cpu")):
        return torch.device("cpu")
    return torch.empty(0, device=NAME if place is None else place).device


def _broadcast(tensor: Tensor, devices: Sequence[object]) -> tuple[Tensor, ...]:
    return tuple(tensor.to(_device(device)) for device in devices)


def _broadcast_all(
    tensors: Sequence[Tensor], devices: Sequence[object], buffer_size: int = 0
) -> object:
    return [[tensor.to(_device(device)) for tensor in tensors] for device in devices]


def _scatter(
    tensor: Tensor,
    devices: Sequence[Any],
    chunk_sizes: Any = None,
    dim: int = 0,
    streams: object = None,
) -> tuple[Tensor, ...]:
    chunks = tensor.split([*chunk_sizes], dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return tuple(chunk.to(_device(device)) for chunk, device in zip(chunks, devices, strict=False))


def _gather(tensors: Sequence[Tensor], dim: int = 0, destination: object = None) -> Tensor:
    return torch.cat([tensor.to(_device(destination)) for tensor in tensors], dim)
