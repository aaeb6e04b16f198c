"""Decides where each path of a job really is.

Every change goes to a copy in the run's folder, so all processes of the job see the same files.
"""

import contextlib
import errno
import hashlib
import os
import posix
import shutil
import sysconfig
from os.path import dirname, isdir, islink, join, lexists
from pathlib import Path

from ...folder import RunFolder
from ..permissions import NOT_FILES

_MAX_LINKS = 40


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Overlay:
    """Lays the job's changes over the real files, in Python.

    A changed file is a copy under `copies`, at its absolute path. A deleted one has a mark. The
    methods expect the `os` module to be stock, and take paths that `resolve` has returned.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._workspace = f"{folder.path.parent}/"
        self.copies, self._deleted = str(folder.files), str(folder.deleted)
        roots = map(sysconfig.get_path, ("platlib", "purelib", "stdlib"))
        self._installation = {root: self.copies + os.path.realpath(root) for root in roots}
        # Nobody replaces these folders, and each realpath() of a module's file passes them.
        self.above_installation = {str(p) for r in self._installation for p in Path(r).parents}

    def is_installed(self, path: str) -> bool:
        """Whether it is in Python's installation, and the job has changed nothing there.

        Imports read thousands of such files, and resolving each would double a check's time.
        """
        for root, copy in self._installation.items():
            if path.startswith(root):
                return ".." not in path and not posix.access(copy, os.F_OK)  # not diverted
        return False

    def resolve(self, path: str, *, follow: bool = True) -> str:
        """As os.path.realpath, in the files that the job sees. A copy's path gives the file's."""
        absolute = path if path.startswith("/") else join(os.getcwd(), path)
        done, parts, links = "", absolute.rstrip("/").split("/")[::-1], 0
        while parts:
            name = parts.pop()
            if name == "..":
                done = done.rpartition("/")[0]
            elif f"{done}/{name}" == self.copies:
                done = ""
            elif name in ("", "."):
                continue
            elif (parts or follow) and islink(link := self.to_read(f"{done}/{name}")):
                if (links := links + 1) > _MAX_LINKS:
                    raise _error(errno.ELOOP, path)
                target = os.readlink(link)
                done = "" if target.startswith("/") else done
                parts += target.split("/")[::-1]
            else:
                done = f"{done}/{name}"
        return done or "/"

    def is_free(self, path: str) -> bool:
        """Whether it is written as usual: a device, shared memory, or a file of ours."""
        return path.startswith(self._workspace) or bool(NOT_FILES.match(path))

    def _mark(self, path: str) -> str:
        return join(self._deleted, hashlib.sha256(os.fsencode(path)).hexdigest())

    def _is_deleted(self, path: str) -> bool:
        """Whether the real file is hidden, by itself or with a folder above it."""
        return lexists(self._deleted) and any(
            lexists(self._mark(str(part))) for part in (path, *Path(path).parents)
        )

    def _room_for(self, path: str) -> str:
        if not isdir(self.to_read(dirname(path))):
            raise _error(errno.ENOENT, path)
        os.makedirs(self.copies + dirname(path), exist_ok=True)
        return self.copies + path

    def to_read(self, path: str) -> str:
        copy = self.copies + path
        if (lexists(copy) and not (isdir(copy) and isdir(path))) or self._is_deleted(path):
            return copy
        return path

    def names_in(self, path: str) -> list[str] | None:
        """A folder's entries, or None if it holds no change."""
        if not isdir(copy := self.copies + path):
            return None
        names = {*os.listdir(copy), *os.listdir(self.to_read(path))}
        return [name for name in sorted(names) if lexists(self.to_read(join(path, name)))]

    def to_write(self, path: str, *, keeps_content: bool = False) -> str:
        current = self.to_read(path)
        is_special = lexists(current) and not (os.path.isfile(current) or islink(current))
        if self.is_free(path) or is_special or (current != path and lexists(current)):
            return current
        copy = self._room_for(path)
        if keeps_content and lexists(current):
            shutil.copy2(path, draft := f"{copy}.{os.getpid()}", follow_symlinks=False)
            with contextlib.suppress(FileExistsError):  # another rank was quicker
                os.link(draft, copy, follow_symlinks=False)
            os.unlink(draft)
        return copy

    def make_folder(self, path: str, mode: int = 0o777) -> None:
        if lexists(self.to_read(path)):
            raise _error(errno.EEXIST, path)
        os.mkdir(self._room_for(path), mode)

    def remove(self, path: str, *, is_folder: bool) -> None:
        if not lexists(current := self.to_read(path)):
            raise _error(errno.ENOENT, path)
        if is_folder != (isdir(current) and not islink(current)):
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self._entries(path):
            raise _error(errno.ENOTEMPTY, path)
        if lexists(copy := self._room_for(path)):
            (os.rmdir if is_folder else os.unlink)(copy)
        if lexists(path):
            os.makedirs(self._deleted, exist_ok=True)
            Path(self._mark(path)).write_bytes(os.fsencode(path))

    def _entries(self, path: str) -> list[str]:
        names = self.names_in(path)
        return os.listdir(path) if names is None else names

    def move(self, source: str, target: str) -> None:
        if not lexists(current := self.to_read(source)):
            raise _error(errno.ENOENT, source)
        if source == target:
            return
        if not isdir(current) or islink(current):
            if islink(self.to_read(target)):  # so that nothing shows through it any more
                self.remove(target, is_folder=False)
            if isdir(destination := self.to_write(target)):
                raise _error(errno.EISDIR, target)
            is_real = lexists(source) and not self.is_free(source)
            os.replace(self.to_write(source, keeps_content=True), destination)
            if is_real and lexists(self.to_read(source)):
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
