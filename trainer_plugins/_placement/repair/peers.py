"""Tells the other ranks why this one has stopped. They would see only a closed connection."""

import contextlib

import torch.distributed as dist

from trainer_plugins._core.findings.errors import DeviceMismatchError
from trainer_plugins._core.groups import is_distributed
from trainer_plugins._core.ranks import has_lost_a_peer
from trainer_plugins._core.torch_compat import default_store

_KEY = "trainer_plugins/refusal"


def share_refusal(error: BaseException | None) -> None:
    """Store the refusal that is ending this rank's run, or raise the one that ended a peer's."""
    if not isinstance(error, RuntimeError) or not is_distributed():
        return
    refusal = None
    with contextlib.suppress(dist.DistError):  # the store may have gone with the rank that held it
        if isinstance(error, DeviceMismatchError):
            default_store().set(_KEY, f"Rank {dist.get_rank()} has stopped: {error}")
        elif has_lost_a_peer(error) and default_store().check([_KEY]):
            refusal = default_store().get(_KEY).decode()
    if refusal:
        raise DeviceMismatchError(refusal) from error
