"""Ranks that all wait, in different groups or for a message, and so never compare notes."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ..._findings.finding import Finding, Kind
from ..._findings.ledger import Explanation, finding_at
from ..._findings.site import Site
from ..._launch.processes import load, save

_PATIENCE_SECONDS = 8


@contextlib.contextmanager
def leaving_word(directory: Path, operation: str) -> Iterator[None]:
    """Let the command see where this rank waits."""
    import torch.distributed as dist

    path = directory / f"waiting.{os.getpid()}.{threading.get_ident()}"
    words = Explanation("", [], "make the ranks send, receive and use their groups in one order")
    finding = finding_at(Site.of_caller(), Kind.HANG, operation, words, repaired=False)
    save(
        path,
        (time.time(), dist.get_world_size(), dataclasses.replace(finding, ranks=[dist.get_rank()])),
    )
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def deadlock(directory: Path) -> list[Finding]:
    """A finding for each rank, if all have waited for a while."""
    waits: list[tuple[float, int, Finding]] = []
    for path in directory.glob("waiting.*"):
        with contextlib.suppress(FileNotFoundError):  # it has just moved on
            waits += filter(None, [load(path)])
    stuck = {f.ranks[0]: f for since, _, f in waits if time.time() - since > _PATIENCE_SECONDS}
    if not stuck or len(stuck) < waits[0][1]:
        return []
    where = ", ".join(
        f"rank {rank} is in {f.operation}() at {f._place}" for rank, f in sorted(stuck.items())
    )
    problem = f"the ranks wait for each other, so NCCL would hang: {where}"
    return [dataclasses.replace(finding, problem=problem) for finding in stuck.values()]
