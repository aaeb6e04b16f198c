"""Tells which rank owns which GPU. NCCL takes any GPU for a rank, but none for two ranks.

Nothing assigns a GPU beforehand. The ranks learn each other's in the collectives that they make.
"""

import os

import torch
import torch.distributed as dist

from trainer_plugins._core.findings.finding import Kind
from trainer_plugins._core.ranks import RANKS_PER_MACHINE

from .._faults import refusal
from .._state import NAME, device_of, machine

_FIX = (
    "give each rank its own device: call torch.cuda.set_device(local_rank) first, and use "
    "accelerator.device or the local rank, not a fixed index"
)


def gpu_of(index: int) -> str:
    """Returns a name for the GPU that means the same on every rank, whichever GPUs each can see."""
    visible = [name.strip() for name in machine.visible.split(",") if name.strip()]
    node = dist.get_rank() // int(os.environ.get(RANKS_PER_MACHINE, dist.get_world_size()))
    return f"{node}/{visible[index]}" if index < len(visible) else f"{node}/#{index}"


def claim(operator: str, tensor: torch.Tensor, gpus: dict[int, str | None]) -> None:
    """`gpus` has the GPU that each rank of the group has brought to a collective."""
    own = gpus.pop(dist.get_rank())
    machine.owners = machine.owners | {gpu: rank for rank, gpu in gpus.items() if gpu}
    if own in gpus.values():
        require_own(operator, tensor)
    machine.owners.pop(own, None)
    machine.own_device = device_of(tensor).index


def require_own(operator: str, tensor: torch.Tensor) -> None:
    if (owner := machine.owners.get(gpu_of(device_of(tensor).index))) is not None:
        ranks = " and ".join(map(str, sorted((owner, dist.get_rank()))))
        message = f"Duplicate GPU detected: ranks {ranks} both use {tensor.device}"
        operands = [("tensor", tensor)]
        raise refusal(message, operator, operands=operands, kind=Kind.COLLECTIVE, fix=_FIX)


def usable_device(device: torch.device) -> torch.device:
    """Returns `device`, or this rank's own if another rank has been seen to own that one."""
    if machine.own_device is not None and gpu_of(device.index) in machine.owners:
        return torch.device(NAME, machine.own_device)
    return device
