"""Keeps a job within an allowance of the host's memory, so that it cannot take a laptop down.

The command measures the job's processes from a thread, and ends them once they pass the allowance.
A process that knows beforehand that it would pass it, as before a large download, says so itself.
"""

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from trainer_plugins._core.cards import in_gib
from trainer_plugins._core.foreign import Function

from ..failures import Cause, Failure
from ..folder import RunFolder

_SHARE = 0.8  # of the available memory, which leaves the rest of the machine room to work
_SECONDS_BETWEEN_LOOKS, _LOOKS_PER_LISTING = 0.025, 8  # To list the processes is the slow part.
# For cgroup 2 and 1: the hierarchy, the files of the limit and the use, and the line for caches.
_CGROUP_FILES = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        *("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
        "total_inactive_file",
    ),
}


class Allowance(NamedTuple):
    """A message: the bytes that all processes of the job may hold together."""

    size: int


class Refusal(NamedTuple):
    """A message: a process is about to pass the allowance, and waits to be ended."""

    reason: str


def default_allowance() -> int:
    return int(_SHARE * min([psutil.virtual_memory().available, *room_in_cgroups(Path("/"))]))


def room_in_cgroups(root: Path) -> Iterator[int]:
    """A container's or a cluster job's limit may be set on any group above this process's."""
    memberships = root / "proc/self/cgroup"
    if memberships.exists():
        for line in memberships.read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller not in _CGROUP_FILES:
                continue
            hierarchy, limit_file, use_file, caches = _CGROUP_FILES[controller]
            for path in (Path(group), *Path(group).parents):
                folder = Path(f"{root}{hierarchy}{path}")
                # A group may be out of sight, have no memory controller, or have the limit "max".
                with contextlib.suppress(OSError, ValueError):
                    limit, used = (int((folder / n).read_text()) for n in (limit_file, use_file))
                    statistics = (folder / "memory.stat").read_text().split()
                    yield limit - used + int(statistics[statistics.index(caches) + 1])


def _memory_of(process: psutil.Process, *, divide_shared: bool) -> int:
    """Leaves out mapped files, such as a data set's, since the kernel can drop those at any time.

    With `divide_shared`, a page that forked workers share counts once between them. That is slow.
    """
    if not psutil.LINUX:
        return process.memory_full_info().uss if divide_shared else process.memory_info().rss
    file = "smaps_rollup" if divide_shared else "status"
    text = Path(f"/proc/{process.pid}/{file}").read_text()
    return 1024 * sum(map(int, re.findall(r"^(?:Rss|Pss_)(?:Anon|Shmem):\s+(\d+)", text, re.M)))


def _total(processes: set[psutil.Process], *, divide_shared: bool) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(OSError, psutil.Error):  # It has ended.
            total += _memory_of(process, divide_shared=divide_shared)
    return total


class MemoryWatch(contextlib.AbstractContextManager["MemoryWatch"]):
    """Watches for as long as its `with` block lasts. `failure` is set if it has ended the job."""

    def __init__(self, folder: RunFolder, size: int | None) -> None:
        self._folder, self._size = folder, size or default_allowance()
        self.failure: Failure | None = None
        folder.post(Allowance(self._size))
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def __exit__(self, *exception: object) -> None:
        self._is_over.set()
        self._thread.join()

    def _watch(self) -> None:
        pids: list[int] = []
        processes: set[psutil.Process] = set()
        while True:
            # The job's processes change only when the machine's do, once its first has the mark.
            if pids != (pids := psutil.pids()) or not processes:
                processes = set(self._folder.processes())
            for _ in range(_LOOKS_PER_LISTING):
                if self._is_over.wait(_SECONDS_BETWEEN_LOOKS):
                    return
                if reason := self._reason_to_end(processes):
                    message = (
                        f"{reason}, and its allowance of this machine's memory is "
                        f"{in_gib(self._size)}. Raise that with --max-memory SIZE"
                    )
                    self.failure = Failure(Cause.MEMORY, message)
                    self._folder.end_processes()
                    return

    def _reason_to_end(self, processes: set[psutil.Process]) -> str | None:
        if refusal := self._folder.get(Refusal):
            return refusal.reason
        if _total(processes, divide_shared=False) <= self._size:
            return None
        used = _total(processes, divide_shared=True)
        return f"the job was ended at {in_gib(used)}" if used > self._size else None


def require_room(folder: RunFolder, what: str, size: int) -> None:
    """Called in the job. It raises nothing, since a job may catch that and go on differently."""
    if (allowance := folder.get(Allowance)) is None:  # A notebook's kernel has none.
        return
    held = _memory_of(psutil.Process(os.getpid()), divide_shared=False)
    if held + size > allowance.size:
        reason = f"the job holds {in_gib(held)} and asks for {in_gib(size)} more for {what}"
        folder.post(Refusal(reason))
        while True:
            time.sleep(1)


def before_fetching_shards(
    folder: RunFolder, fetch: Function, name: str, index_file: str, *args: object, **kwargs: object
) -> object:
    """Stands in for transformers' `get_checkpoint_shard_files`."""
    metadata = json.loads(Path(index_file).read_bytes()).get("metadata") or {}
    require_room(folder, f"the weights of {name}", int(metadata.get("total_size", 0)))
    return fetch(name, index_file, *args, **kwargs)
