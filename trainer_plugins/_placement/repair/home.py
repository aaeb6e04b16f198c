"""Finds the device that a call belongs on: this rank's, or its nn.DataParallel replica's."""

import sys
from typing import NamedTuple

import torch

from trainer_plugins._core.ranks import local_rank
from trainer_plugins._core.upstream import accelerate_state

from .call import Call


class Home(NamedTuple):
    """Where repairs take operands. `limit` is the size in bytes above which a copy is avoided."""

    device: torch.device
    limit: float
    is_replica: bool = False


def current_device(device_type: str) -> torch.device:
    backend = getattr(torch, device_type)
    index = backend.current_device() if hasattr(backend, "current_device") else 0
    return torch.device(device_type, index)


def device_outside_a_trainer(call: Call, default_type: str | None) -> torch.device:
    """Go by the call itself: a plain script need not tell torch which device its rank owns."""
    chosen = accelerate_state().get("device") if "accelerate" in sys.modules else None
    used = list(dict.fromkeys(t.device for t in call.tensors().values() if not t.is_cpu))
    device_type = used[0].type if used else default_type
    if device_type is None or device_type == "meta":
        return torch.device("cpu")
    if chosen is not None and chosen.type != "cpu" and chosen.index is not None:
        return torch.device(device_type, chosen.index)
    if len(used) == 1:
        return used[0]
    current, index = current_device(device_type), local_rank() or 0
    if not current.index and 0 < index < getattr(torch, device_type).device_count():
        return torch.device(device_type, index)
    return current
