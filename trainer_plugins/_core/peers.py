"""Lets ranks compare notes through their store, so that the job's collectives stay as they are."""

import contextlib
import datetime
import math
import os
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import psutil
import torch.distributed as dist

from .groups import world_size
from .ranks import plays_all_ranks
from .torch_compat import default_store

Shared = TypeVar("Shared")
_HELD_SECONDS = 2  # A rank that stays so long in a collective is waiting there for this one.
_POLL_SECONDS = 0.002


def has_peers() -> bool:
    return world_size() > 1 and not plays_all_ranks()


def enter(key: str) -> None:
    """Say that this rank will share something under `key`, if the others do."""
    _publish(f"{key}/entered", True)


def have_all_entered(key: str) -> bool:
    with contextlib.suppress(dist.DistNetworkError):  # Rank 0 has ended, and the store with it.
        return not has_peers() or all(_has(f"{key}/entered", r) for r in range(world_size()))
    return False


@contextlib.contextmanager
def in_a_collective() -> Iterator[None]:
    """Tells `share` on the other ranks that this one cannot come before the collective ends."""
    _publish("held", (os.getpid(), time.time()))
    try:
        yield
    finally:
        _publish("held", (os.getpid(), math.inf))


def share(key: str, own: Shared, *, with_all: bool = False) -> list[Shared]:
    """Returns every rank's `own`. Unless `with_all`, it skips ranks that did not `enter`.

    It also skips those that cannot come, since they have ended or wait for us in a collective.
    """
    if not has_peers():
        return [own]
    _publish(key, own)
    began = time.time()
    try:
        ranks = [r for r in range(world_size()) if with_all or _has(f"{key}/entered", r)]
        while any(not _has(key, rank) and _may_come(rank, began) for rank in ranks):
            time.sleep(_POLL_SECONDS)
        return [_read(key, rank) for rank in ranks if _has(key, rank)] or [own]
    except dist.DistNetworkError:  # Rank 0 has ended, and the store with it.
        return [own]


def _may_come(rank: int, since: float) -> bool:
    if not _has("held", rank):
        return True
    process, held_since = _read("held", rank)
    return psutil.pid_exists(process) and time.time() < max(held_since, since) + _HELD_SECONDS


def _publish(key: str, own: object) -> None:
    if has_peers():
        with contextlib.suppress(dist.DistNetworkError):  # Rank 0 has ended, and the store with it.
            default_store().set(_place(key, dist.get_rank()), pickle.dumps(own))


def _place(key: str, rank: int) -> str:
    return f"trainer-plugins/{key}/{rank}"


def _has(key: str, rank: int) -> bool:
    return default_store().check([_place(key, rank)])


def _read(key: str, rank: int) -> Any:
    return pickle.loads(default_store().get(_place(key, rank)))


def post(key: str, own: Shared) -> list[Shared] | None:
    """Shares `own` without waiting. The last rank to call gets all parts, and the others None."""
    if not has_peers():
        return [own]
    store = default_store()
    store.set(_place(key, dist.get_rank()), pickle.dumps(own))
    if store.add(f"trainer-plugins/{key}/count", 1) != world_size():
        return None
    return [_read(key, rank) for rank in range(world_size())]


def agree(
    key: str,
    own: Shared,
    combine: Callable[[list[Shared]], Shared],
    seconds: float,
    *,
    polls: bool = False,
) -> Shared | None:
    """Every rank gets the same answer: all parts combined, or None if one came too late.

    The last rank to come combines the parts, so the traffic is linear in the number of ranks.
    Where timeouts are usual, a rank `polls`: the store's own timeout is slow, and prints warnings.
    """
    if not has_peers():
        return combine([own])
    store, place, answer = default_store(), f"trainer-plugins/{key}/answer", None
    if (parts := post(key, own)) is not None:
        answer = combine(parts)
    elif polls:
        deadline = time.time() + seconds
        while not store.check([place]) and time.time() < deadline:
            time.sleep(_POLL_SECONDS)
    else:
        with contextlib.suppress(RuntimeError):  # At a timeout, this rank proposes None below.
            store.wait([place], datetime.timedelta(seconds=seconds))
    # The store keeps the first proposal, so a late rank cannot answer otherwise than the rest.
    agreed: Shared | None = pickle.loads(store.compare_set(place, "", pickle.dumps(answer)))
    return agreed


def first_answer(key: str, own: Shared) -> Shared:
    """Returns what the first rank to come has answered under `key`. No rank waits for another."""
    if has_peers():
        with contextlib.suppress(dist.DistNetworkError):  # Rank 0 has ended, and the store with it.
            place = f"trainer-plugins/{key}"
            own = pickle.loads(default_store().compare_set(place, "", pickle.dumps(own)))
    return own


def new_key(name: str) -> str:
    """A key that no earlier call has given, and the same on each rank.

    The count is kept in the store, because torchrun's store outlives a restart of the ranks.
    """
    if not has_peers():
        return name
    name = f"{name} on {world_size()} ranks"
    return f"{name} {default_store().add(f'trainer-plugins/{name}/{dist.get_rank()}', 1)}"
