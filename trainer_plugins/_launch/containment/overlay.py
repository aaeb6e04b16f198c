"""Decides where each path of a job really is.

Changes to files that existed, and all weights, go to a shadow tree in the job's folder. Other new
files are written in place. All state is in that folder, so every process of the job sees the same.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from os.path import dirname, isdir, join, lexists
from pathlib import Path

from ..._base.frames import frames

_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|distcp|onnx|h5|msgpack)$"
    r"|/(checkpoint[-_]\d+|global_step\d+)(/|$)"
)
# Whatever is written under such a function, a config too, is part of a checkpoint.
_SAVING = re.compile("_?save_(pretrained|model|state|checkpoint|metrics|state_dict)$")
_CACHE_PARTS = re.compile(r"/((models|datasets|spaces|kernels)--[^/]+|\.locks|__pycache__)(/|$)")
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE"),
    *("TRANSFORMERS_CACHE", "TORCH_HOME", "TRITON_CACHE_DIR"),
)
_NEW, _GONE, _DISCARDED = "new", "gone", "discarded"


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Overlay:
    """Each method takes absolute paths without links, and expects the `os` module to be stock."""

    def __init__(self, directory: Path) -> None:
        self._workspace = str(directory.parent)
        self._files, self._marks = str(directory / "files"), str(directory / "marks")
        os.makedirs(self._marks, exist_ok=True)

    def is_free(self, path: str) -> bool:
        """Whether it is written as usual: a device, a download cache, or a file of ours."""
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        roots = [join(cache, name) for name in ("huggingface", "torch", "pip")]
        roots = [os.path.realpath(r) for r in (*roots, *map(os.environ.get, _CACHE_VARIABLES)) if r]
        if any(os.getcwd().startswith(root) for root in roots):  # such as HF_HOME=.
            roots = [join(root, name) for root in roots for name in ("hub", "modules", "xet")]
        roots += [self._workspace, "/proc", "/sys", "/dev/fd"]
        return bool(_CACHE_PARTS.search(path)) or any(f"{path}/".startswith(f"{r}/") for r in roots)

    def is_untouched(self) -> bool:
        return not lexists(self._files)

    def _marker(self, kind: str, path: str) -> str:
        return join(self._marks, f"{kind}.{hashlib.sha256(os.fsencode(path)).hexdigest()}")

    def _mark(self, kind: str, path: str) -> None:
        Path(self._marker(kind, path)).write_bytes(os.fsencode(path))

    def _is(self, kind: str, path: str) -> bool:
        return lexists(self._marker(kind, path))

    def _is_new(self, path: str) -> bool:
        return any(self._is(_NEW, str(part)) for part in (path, *Path(path).parents))

    def _shadow(self, path: str, *, make_room: bool = False) -> str:
        if make_room:
            os.makedirs(self._files + dirname(path), exist_ok=True)
        return self._files + path

    def to_read(self, path: str) -> str:
        shadow = self._shadow(path)
        if self._is(_GONE, path) or (lexists(shadow) and not (isdir(shadow) and isdir(path))):
            return shadow
        return path

    def names_in(self, path: str) -> list[str] | None:
        """A folder's entries, or None if it holds no change."""
        if not isdir(shadow := self._shadow(path)):
            return None
        names = {*os.listdir(shadow), *(os.listdir(path) if isdir(path) else ())}
        return [name for name in sorted(names) if lexists(self.to_read(join(path, name)))]

    def to_write(self, path: str, *, keeps_content: bool = False, divert: bool = False) -> str:
        current = self.to_read(path)
        is_special = os.path.exists(current) and not os.path.isfile(current)
        if self.is_free(path) or is_special or (current != path and lexists(current)):
            return current
        if not isdir(self.to_read(dirname(path))):
            raise _error(errno.ENOENT, path)
        if current == path and lexists(path) and self._is_new(path):
            if divert:
                self._mark(_DISCARDED, path)
            return path
        if not (lexists(path) or divert or self._is_checkpoint(path)):
            self._mark(_NEW, path)
            return path
        shadow = self._shadow(path, make_room=True)
        if keeps_content and current == path and lexists(path):
            shutil.copy2(path, draft := self._marker(f"draft{os.getpid()}", path))
            with contextlib.suppress(FileExistsError):  # another rank was quicker
                os.link(draft, shadow)
            os.unlink(draft)
        return shadow

    def _is_checkpoint(self, path: str) -> bool:
        if self.to_read(dirname(path)) != dirname(path):
            return True
        stack = [frame.f_code for frame in frames()]
        if any(code.co_filename.endswith("/tempfile.py") for code in stack):
            return False  # it deletes its files in a way that we do not see
        return bool(_WEIGHTS.search(path)) or any(_SAVING.match(code.co_name) for code in stack)

    def make_folder(self, path: str, mode: int = 0o777) -> None:
        if lexists(self.to_read(path)):
            raise _error(errno.EEXIST, path)
        if not isdir(parent := self.to_read(dirname(path))):
            raise _error(errno.ENOENT, path)
        if lexists(path) or parent != dirname(path) or _WEIGHTS.search(path):
            os.mkdir(self._shadow(path, make_room=True), mode)
        else:
            self._mark(_NEW, path)
            os.mkdir(path, mode)

    def remove(self, path: str, *, is_folder: bool) -> None:
        if not lexists(current := self.to_read(path)):
            raise _error(errno.ENOENT, path)
        if is_folder != (isdir(current) and not os.path.islink(current)):
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self._entries(path):
            raise _error(errno.ENOTEMPTY, path)
        delete = os.rmdir if is_folder else os.unlink
        if lexists(shadow := self._shadow(path)):
            delete(shadow)
        if lexists(path) and self._is_new(path):
            delete(path)
        elif lexists(path):
            self.hide(path)

    def hide(self, path: str) -> None:
        self._shadow(path, make_room=True)
        self._mark(_GONE, path)

    def _entries(self, path: str) -> list[str]:
        names = self.names_in(path)
        return os.listdir(path) if names is None else names

    def move(self, source: str, target: str) -> None:
        if not lexists(current := self.to_read(source)):
            raise _error(errno.ENOENT, source)
        if source == target:
            return
        if not isdir(current) or os.path.islink(current):
            is_old = current == source and not (self._is_new(source) or self.is_free(source))
            divert = is_old or current != source or self._is(_DISCARDED, source)
            destination = self.to_write(target, divert=divert)
            if isdir(destination) and not os.path.islink(destination):
                raise _error(errno.EISDIR, target)
            (shutil.copy2 if is_old else shutil.move)(current, destination)
            if lexists(self.to_read(source)):
                self.remove(source, is_folder=False)
            return
        if target.startswith(f"{source}/"):
            raise _error(errno.EINVAL, target)
        if lexists(self.to_read(target)):
            self.remove(target, is_folder=True)
        self.make_folder(target)
        for name in self._entries(source):
            self.move(join(source, name), join(target, name))
        self.remove(source, is_folder=True)


def _marked(directory: Path, kind: str) -> Iterator[str]:
    return (os.fsdecode(mark.read_bytes()) for mark in directory.glob(f"marks/{kind}.*"))


def hide_new_files(earlier: Path, directory: Path) -> None:
    """Let the run in `directory` start from the files that the one in `earlier` found."""
    overlay = Overlay(directory)
    new = set(_marked(earlier, _NEW))
    for path in filter(lexists, new):
        if dirname(path) in new:  # its folder is hidden, and must not appear to make room for it
            overlay._mark(_GONE, path)
        elif not overlay.is_free(path):
            overlay.hide(path)


def diverted_paths(directory: Path) -> list[str]:
    """The files that the job believes it has written or deleted, and has not."""
    root = str(directory / "files")
    written = (join(folder[len(root) :], n) for folder, _, names in os.walk(root) for n in names)
    return sorted({*written, *_marked(directory, _GONE), *_marked(directory, _DISCARDED)})


def describe_diverted(paths: list[str]) -> str:
    folders: list[str] = []
    for path in paths:
        folder = path if dirname(path) == os.getcwd() else dirname(path)
        folders = [known for known in folders if not known.startswith(f"{folder}/")]
        if not any(f"{folder}/".startswith(f"{known}/") for known in folders):
            folders.append(folder)
    names = [folder.removeprefix(f"{os.getcwd()}/") for folder in folders]
    shown = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
    return f"writes to {shown} were diverted and discarded (--allow-writes keeps them)"


def remove_leftovers(directory: Path) -> None:
    """Delete weights that had to be written in place, and new folders that stayed empty."""
    for path in _marked(directory, _DISCARDED):
        with contextlib.suppress(OSError):  # the job has deleted it
            os.unlink(path)
    for path in sorted(_marked(directory, _NEW), reverse=True):
        with contextlib.suppress(OSError):  # it is a file, or holds one
            os.rmdir(path)
