"""Settles which batches run on ranks that meet in collectives while they read their loaders.

All ranks run each other's picks as far as the shortest loader goes. Those with more batches then
go on alone, as in the real run. Unless the job provides for that, it hangs there.
"""

import math
from typing import NamedTuple

from trainer_plugins._core import peers
from trainer_plugins._core.notes import note

# A job may even the ranks out by the difference of their lengths, so a small one is kept exactly.
_MAX_SURPLUS = 16


class Share(NamedTuple):
    """What one rank knows of its own pass."""

    picks: list[int]
    length: int | None  # of its loader
    reads: float  # The real run reads at least so many batches.
    is_end_true: bool  # Our last batch is like the real run's.
    wants_the_last: bool


class Agreement(NamedTuple):
    """Where the ranks' loaders differ in length: the shortest that the real run reads to its end.

    `lengths` has those of all ranks, if another rank reads on from there. `is_abridged` says that
    this rank skips some of those batches.
    """

    shortest: float = math.inf
    lengths: frozenset[int] = frozenset()
    is_abridged: bool = False


def exchange(key: str, own: Share) -> tuple[list[Share], Share]:
    """Returns the shares of the ranks that decide, and the one that this rank goes by.

    A pipeline's first stage reads its batch while the next waits for it, and so decides alone. The
    later stages follow it, since their labels must stay with its inputs.
    """
    shares = peers.share(key, own)
    first = peers.first_answer(f"{key}/first", shares)
    if len(first) >= len(shares) or any(share.length != own.length for share in shares):
        return shares, own
    if set(own.picks).difference(*(share.picks for share in first)):
        note("one rank chose the unusual batches for all, so some of another rank's did not run")
    return first, first[0]


def agree_on(
    shares: list[Share], own: Share, step_size: int, *, may_read_on: bool
) -> tuple[Agreement, set[int]]:
    """Returns the agreement, and the positions that the rank with the share `own` runs."""
    positions = {position for share in shares for position in share.picks}
    ends = [share.length for share in shares if share.length and share.length <= share.reads]
    if not ends:
        return Agreement(), positions
    shortest, lengths = min(ends), frozenset(share.length or int(share.reads) for share in shares)
    if not all(share.is_end_true and share.length for share in shares):
        positions.discard(shortest - 1)
    elif any(share.wants_the_last for share in shares):
        positions.update(end - 1 for end in ends)
    surplus = int(max(share.reads for share in shares)) - shortest
    if not (surplus and may_read_on):
        agreement = Agreement(shortest if len(lengths) > 1 else math.inf)
        return agreement, {position for position in positions if position < shortest}
    positions.update(range(shortest, shortest + (step_size if surplus > _MAX_SURPLUS else surplus)))
    end = max(own.reads, shortest)
    agreement = Agreement(shortest, lengths, surplus > _MAX_SURPLUS and end > shortest)
    return agreement, {position for position in positions if position < end}
