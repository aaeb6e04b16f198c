"""Keeps what the Hub's client and torch hub have fetched whole, and no more of their caches."""

import functools
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trainer_plugins._core import stand_ins
from trainer_plugins._core.files import replacing
from trainer_plugins._core.foreign import Function
from trainer_plugins._core.notes import tell
from trainer_plugins._core.patching import Patches
from trainer_plugins._core.upstream import LINK_A_DOWNLOAD, TORCH_HUB_CHECKOUT

from ..folder import RunFolder

_HUB_RECORDS = ("refs", ".no_exist", "trees")  # what lets a cached repository load offline


class Download(NamedTuple):
    """A message: files that belong together, each with its size and time when it was finished."""

    stamps: dict[str, tuple[int, int]]
    repository: str | None  # its folder in the Hub's cache


class Awaited(NamedTuple):
    """A message: the job waits until the command has kept the downloads so far."""

    key: tuple[int, int]


class _Seen(threading.local):
    """What the download that this thread is making has been seen to do."""

    has_fetched = has_linked = False


class Downloads:
    """Notices in the job which files have been downloaded, so that the command keeps them.

    With `waits`, the job pauses until a file is at its real place, where native code can read it.
    """

    def __init__(self, folder: RunFolder, *, waits: bool) -> None:
        self._folder, self._waits, self._seen = folder, waits, _Seen()
        self._lstat = os.lstat  # before it is diverted, when a copy's path would show the real file

    def install(self, patches: Patches) -> None:
        table: dict[str, Function] = {
            "huggingface_hub.file_download:hf_hub_download": self._hub_file,
            "huggingface_hub.file_download:http_get": functools.partial(self._see, "has_fetched"),
            LINK_A_DOWNLOAD: functools.partial(self._see, "has_linked"),
            "torch.hub:download_url_to_file": self._torch_hub_file,
            TORCH_HUB_CHECKOUT: self._checkout,
        }
        stand_ins.install(patches, stand_ins.stand_ins_for(table))

    def _see(self, event: str, original: Function, /, *args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        setattr(self._seen, event, True)
        return result

    def _hub_file(self, original: Function, /, *args: object, **kwargs: object) -> object:
        """A file that the client only finds in its cache may be one that the job has put there."""
        seen = self._seen
        seen.has_fetched = seen.has_linked = False
        result = original(*args, **kwargs)
        if isinstance(result, str) and not kwargs.get("local_dir"):
            link = os.path.join(os.path.realpath(os.path.dirname(result)), os.path.basename(result))
            repository = link.partition("/snapshots/")[0]
            if seen.has_fetched:
                self._notice([os.path.realpath(link), link], repository)
            elif seen.has_linked and os.path.islink(link):
                self._notice([link], repository)
            self._wait_for([link])  # Another rank may be the one that has fetched it.
        return result

    def _torch_hub_file(
        self, original: Function, url: str, dst: str, *args: object, **kwargs: object
    ) -> None:
        self._see("has_fetched", original, url, dst, *args, **kwargs)
        path = Path(dst).expanduser().resolve()
        # A file right in the hub's folder is an archive that is about to be unpacked and deleted.
        is_in_the_cache = Path(sys.modules["torch.hub"].get_dir()).resolve() in path.parent.parents
        if is_in_the_cache and path.stat().st_size:  # A withheld request leaves an empty file.
            self._notice([str(path)])
            self._wait_for([str(path)])

    def _checkout(self, original: Callable[..., str], /, *args: object, **kwargs: object) -> str:
        self._seen.has_fetched = False
        checkout = original(*args, **kwargs)
        if self._seen.has_fetched:
            files = (path for path in Path(checkout).resolve().rglob("*") if not path.is_dir())
            self._notice(paths := [str(path) for path in files if "__pycache__" not in path.parts])
            self._wait_for(paths)
        return checkout

    def _stamps(self, paths: list[str]) -> dict[str, tuple[int, int]]:
        found = ((path, _stamp(f"{self._folder.files}{path}", self._lstat)) for path in paths)
        return {path: stamp for path, stamp in found if stamp}

    def _notice(self, paths: list[str], repository: str | None = None) -> None:
        if stamps := self._stamps(paths):
            self._folder.post_once(Download(stamps, repository), paths)

    def _wait_for(self, paths: list[str]) -> None:
        if self._waits and self._stamps(paths):
            self._folder.post(Awaited(key := (os.getpid(), threading.get_ident())), key)
            while self._folder.get(Awaited, key):
                time.sleep(0.01)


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
    # Links come last, since one is kept only if its file has been.
    for path in map(Path, sorted(paths, key=lambda path: os.path.islink(f"{folder.files}{path}"))):
        copy = Path(f"{folder.files}{path}")
        try:
            target = os.path.normpath(path.parent / copy.readlink()) if copy.is_symlink() else copy
            if os.path.exists(target) and not os.path.lexists(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as draft:
                    shutil.move(copy, draft)
        except OSError as error:
            tell(f"note: a download is not kept: {error}")
            return


def _is_as(folder: RunFolder, path: str, stamp: tuple[int, int]) -> bool:
    now = _stamp(f"{folder.files}{path}", os.lstat)
    return now == stamp or (now is None and os.path.lexists(path))  # it has been kept already
