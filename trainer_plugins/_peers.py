"""Lets ranks compare notes through their store, so that the job's collectives stay as they are."""

import datetime
import pickle
from typing import TypeVar

import torch.distributed as dist

from ._base.groups import world_size
from ._base.ranks import plays_all_ranks
from ._torch_compat import default_store

Shared = TypeVar("Shared")
_PATIENCE = datetime.timedelta(days=1)  # a rank that dies takes the others with it


def has_peers() -> bool:
    return world_size() > 1 and not plays_all_ranks()


def enter(key: str) -> None:
    """Say that this rank will share something under `key`, if the others do."""
    if has_peers():
        default_store().set(f"trainer-plugins/{key}/{dist.get_rank()}/entered", b"1")


def share(key: str, own: Shared, *, with_all: bool = False) -> list[Shared]:
    """What each rank gives: all of them, or those that have entered."""
    if not has_peers():
        return [own]
    store, places = default_store(), [f"trainer-plugins/{key}/{r}" for r in range(world_size())]
    store.set(places[dist.get_rank()], pickle.dumps(own))
    places = [place for place in places if with_all or store.check([f"{place}/entered"])]
    store.wait(places, _PATIENCE)
    return [pickle.loads(store.get(place)) for place in places] or [own]


def post(key: str, own: Shared, ranks: list[int] | None = None) -> list[Shared] | None:
    """Waits for nobody. The last of those ranks to come gets what each has given."""
    if not has_peers():
        return None
    store, prefix = default_store(), f"trainer-plugins/{key}"
    store.set(f"{prefix}/{dist.get_rank()}", pickle.dumps(own))
    places = [f"{prefix}/{rank}" for rank in ranks or range(world_size())]
    return [pickle.loads(store.get(place)) for place in places] if store.check(places) else None
