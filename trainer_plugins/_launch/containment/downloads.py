"""Keeps what the Hub's client and torch hub have fetched whole, and no more of their caches."""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..._base import stand_ins
from ..._base.files import replacing
from ..._base.foreign import Function
from ..._base.patching import Patches
from ..._base.stand_ins import StandIn
from ..._base.upstream import TORCH_HUB_CHECKOUT
from ..folder import RunFolder

_HUB_RECORDS = ("refs", ".no_exist", "trees")  # what lets a cached repository load offline


class Download(NamedTuple):
    """A message: files that belong together, each with its size and time when it was finished."""

    stamps: dict[str, tuple[int, int]]
    repository: str | None  # its folder in the Hub's cache


class Awaited(NamedTuple):
    """A message: the job waits until the command has kept the downloads so far."""

    key: tuple[int, int]


class Downloads:
    """With `waits`, each gets to its real place at once, where native code can read it."""

    def __init__(self, folder: RunFolder, *, waits: bool) -> None:
        self._folder, self._waits = folder, waits
        self._lstat = os.lstat  # before it is diverted, when a copy's path would show the real file

    def install(self, patches: Patches) -> None:
        hub = StandIn("huggingface_hub.file_download:hf_hub_download", self._hub_file)
        file = StandIn("torch.hub:download_url_to_file", self._torch_hub_file)
        stand_ins.install(patches, [hub, file, StandIn(TORCH_HUB_CHECKOUT, self._checkout)])

    def _hub_file(self, original: Function, /, *args: object, **kwargs: object) -> object:
        start, result = _now(), original(*args, **kwargs)
        if isinstance(result, str) and not kwargs.get("local_dir"):
            link = os.path.join(os.path.realpath(os.path.dirname(result)), os.path.basename(result))
            self._notice([os.path.realpath(link), link], start, link.partition("/snapshots/")[0])
        return result

    def _torch_hub_file(
        self, original: Function, url: str, dst: str, *args: object, **kwargs: object
    ) -> None:
        start = _now()
        original(url, dst, *args, **kwargs)
        path = Path(dst).expanduser().resolve()
        # A file right in the hub's folder is an archive that is about to be unpacked and deleted.
        if Path(sys.modules["torch.hub"].get_dir()).resolve() in path.parent.parents:
            self._notice([str(path)], start)

    def _checkout(self, original: Callable[..., str], /, *args: object, **kwargs: object) -> str:
        start, checkout = _now(), original(*args, **kwargs)
        paths = (path for path in Path(checkout).resolve().rglob("*") if not path.is_dir())
        self._notice([str(path) for path in paths if "__pycache__" not in path.parts], start)
        return checkout

    def _notice(self, paths: list[str], start: int, repository: str | None = None) -> None:
        """Only what the call has made is a download, and not what the job had put there."""
        folder, key = self._folder, (os.getpid(), threading.get_ident())
        found = ((path, _stamp(f"{folder.files}{path}", self._lstat)) for path in paths)
        stamps = {path: stamp for path, stamp in found if stamp and stamp[1] > start}
        if stamps:
            folder.post_once(Download(stamps, repository), paths)
        if stamps and self._waits:
            folder.post(Awaited(key), key)
            while folder.get(Awaited, key):
                time.sleep(0.01)


def _now() -> int:
    """A time that any file from before precedes, and any file from now on follows."""
    now = time.time_ns()
    time.sleep(0.01)  # one tick of the clock that stamps files
    return now


def _stamp(path: str, lstat: Callable[[str], os.stat_result]) -> tuple[int, int] | None:
    try:
        status = lstat(path)
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def keep_awaited_downloads(folder: RunFolder) -> None:
    if waiting := folder.read(Awaited):
        keep_downloads(folder)
        for awaited in waiting:
            folder.withdraw(Awaited, awaited.key)


def keep_downloads(folder: RunFolder) -> None:
    """Move them to their real places. A file that is there already is never replaced."""
    noticed = folder.read(Download)
    changed = {p for d in noticed for p, stamp in d.stamps.items() if not _is_as(folder, p, stamp)}
    downloads = [download for download in noticed if changed.isdisjoint(download.stamps)]
    paths = [path for download in downloads for path in download.stamps]
    for repository in {download.repository for download in downloads if download.repository}:
        records = (Path(f"{folder.files}{repository}", name).rglob("*") for name in _HUB_RECORDS)
        found = (str(path) for part in records for path in part if path.is_file())
        paths += [path.removeprefix(str(folder.files)) for path in found]
    for path in map(Path, paths):
        try:
            if not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as draft:
                    shutil.move(f"{folder.files}{path}", draft)
        except OSError as error:
            print(f"trainer-plugins: note: a download is not kept: {error}", file=sys.stderr)
            return


def _is_as(folder: RunFolder, path: str, stamp: tuple[int, int]) -> bool:
    now = _stamp(f"{folder.files}{path}", os.lstat)
    return now == stamp or (now is None and os.path.lexists(path))  # it has been kept already
