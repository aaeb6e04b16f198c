"""Answers questions about process groups, also where there is none."""

from typing import Any

import torch.distributed as dist


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size(group: Any = None) -> int:
    return dist.get_world_size(group) if is_distributed() else 1


def backends(group: "dist.ProcessGroup | None" = None) -> dict[str, str]:
    """The group's backend for each device type."""
    pairs = dist.get_backend_config(group).split(",")
    return dict(pair.split(":") for pair in pairs)
