"""Keeps what the Hub's client and torch hub have fetched whole, and no more of their caches."""

import functools
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ..._base import stand_ins
from ..._base.files import replacing
from ..._base.patching import Patches
from ..._base.stand_ins import StandIn
from ..._base.upstream import TORCH_HUB_CHECKOUT
from ..folder import RunFolder

_HUB_RECORDS = ("refs", ".no_exist", "trees")  # what lets a cached repository load offline


class Download(NamedTuple):
    """A message: files that belong together, each with its size and time when it was finished."""

    stamps: dict[str, tuple[int, int]]
    repository: str | None = None  # its folder in the Hub's cache


def notice_downloads(patches: Patches, folder: RunFolder) -> None:
    table: dict[str, Callable[..., object]] = {
        "huggingface_hub.file_download:hf_hub_download": _hub_file,
        "torch.hub:download_url_to_file": _torch_hub_file,
        TORCH_HUB_CHECKOUT: _torch_hub_checkout,
    }
    stand_ins.install(patches, [StandIn(t, functools.partial(f, folder)) for t, f in table.items()])


def _hub_file(
    folder: RunFolder, original: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    result = original(*args, **kwargs)
    if isinstance(result, str) and not kwargs.get("local_dir"):
        link = os.path.join(os.path.realpath(os.path.dirname(result)), os.path.basename(result))
        _notice(folder, [os.path.realpath(link), link], link.partition("/snapshots/")[0])
    return result


def _torch_hub_file(
    folder: RunFolder,
    original: Callable[..., None],
    url: str,
    dst: str,
    *args: object,
    **kwargs: object,
) -> None:
    original(url, dst, *args, **kwargs)
    path = Path(dst).expanduser().resolve()
    if path.is_relative_to(Path(sys.modules["torch.hub"].get_dir()).resolve()):
        _notice(folder, [str(path)])


def _torch_hub_checkout(
    folder: RunFolder, original: Callable[..., str], /, *args: object, **kwargs: object
) -> str:
    checkout = original(*args, **kwargs)
    _notice(folder, (str(p) for p in Path(checkout).resolve().rglob("*") if not p.is_dir()))
    return checkout


def _notice(folder: RunFolder, paths: Iterable[str], repository: str | None = None) -> None:
    """The first stamps stay, so a file that the job has changed cannot pass as a later download."""
    copies = {path: f"{folder.files}{path}" for path in paths}
    stamps = {path: _stamp(copy) for path, copy in copies.items() if os.path.lexists(copy)}
    folder.post_once(Download(stamps, repository if stamps else None), [*copies])


def _stamp(path: str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_size, status.st_mtime_ns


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
    return os.path.lexists(copy := f"{folder.files}{path}") and _stamp(copy) == stamp
