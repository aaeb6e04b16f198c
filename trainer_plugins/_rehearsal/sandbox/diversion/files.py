"""Sends Python's file functions through the overlay."""

import builtins
import contextlib
import errno
import functools
import itertools
import os
import pkgutil
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

from trainer_plugins._core.foreign import Function, Method
from trainer_plugins._core.patching import Patches

from ..permissions import WRITING, until_uninterrupted
from .overlay import Overlay

_WRITES = frozenset("wax+")  # in a mode of open()
_MODES = ((os.O_EXCL, "x"), (os.O_TRUNC, "w"), (WRITING, "+"))  # for the flags of os.open()
_OF_THE_SAME_NAME = ("listdir", "scandir", "mkdir", "link", "symlink", "getcwd")  # in `_Files`
_READERS = ("stat", "access", "chdir", "statvfs", "listxattr", "getxattr")
_EDITORS = ("chmod", "chown", "utime", "setxattr")
FilePath = str | bytes | os.PathLike[str]
_local = threading.local()


@contextlib.contextmanager
def stock_functions() -> Iterator[None]:
    """The overlay itself works on the real files."""
    outer, _local.is_inside = getattr(_local, "is_inside", False), True
    try:
        yield
    finally:
        _local.is_inside = outer


def is_path(value: object) -> TypeGuard[FilePath]:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(os.fspath(value))


def _resolved(overlay: Overlay, path: FilePath, dir_fd: int | None, *, follow: bool) -> str:
    text = os.fsdecode(path)
    if dir_fd is not None:
        text = os.path.join(f"/dev/fd/{dir_fd}", text)
    return overlay.resolve(text, follow=follow)


def locate(overlay: Overlay, path: object, mode: str, dir_fd: int | None = None) -> Any:
    """What to open in the place of `path`. `mode` is as for open(), or "l" for a link itself."""
    text, is_writing = os.fsdecode(path) if is_path(path) else "", not _WRITES.isdisjoint(mode)
    if not text or text.startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return path
    if not is_writing and (text in overlay.above_installation or overlay.is_installed(text)):
        return path
    with stock_functions():
        real = _resolved(overlay, text, dir_fd, follow="l" not in mode)
        found = overlay.to_read(real)
        if is_writing and not ("x" in mode and os.path.lexists(found)):
            found = overlay.to_write(real, keeps_content="w" not in mode)
        is_as_given = dir_fd is None and found == os.path.realpath(text)
    return path if is_as_given else found


class _Diverted:
    """Replaces a builtin such as `open`. Like that, it binds as no method and pickles by name."""

    def __init__(self, path: str, original: Method, around: Function) -> None:
        functools.update_wrapper(self, original)
        self._path, self._around = path, around
        self._original = functools.partial(until_uninterrupted, original)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if getattr(_local, "is_inside", False):
            return self._original(*args, **kwargs)
        if not args:  # the paths were given by keyword
            args = tuple(kwargs.pop(n) for n in ("file", "path", "src", "dst") if n in kwargs)
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return pkgutil.resolve_name, (self._path,)


class _Entry(os.PathLike[str]):
    """Stands in for os.DirEntry in a folder that holds changes."""

    def __init__(self, folder: Any, name: str) -> None:
        self.name, self.path = name, os.path.join(os.fsdecode(folder), name)

    def __fspath__(self) -> str:
        return self.path

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)


class _Entries(contextlib.AbstractContextManager["_Entries"], Iterator[_Entry]):
    """Stands in for the iterator of os.scandir."""

    def __init__(self, folder: object, names: list[str]) -> None:
        self._entries = (_Entry(folder, name) for name in names)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries.close()

    __exit__ = close


class _Files:
    """Each method takes over one function, which it gets first."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def access(
        self, how: str, original: Method, path: str, /, *args: object, **kwargs: Any
    ) -> object:
        how += "" if kwargs.get("follow_symlinks", True) else "l"
        found = locate(self._overlay, path, how, kwargs.get("dir_fd"))
        try:
            return original(found, *args, **kwargs)
        except OSError as error:
            error.filename = os.fspath(path) if found is not path else error.filename
            raise

    def edit(self, original: Method, path: str, *args: object, **kwargs: object) -> object:
        return None if os.path.isdir(path) else self.access("+", original, path, *args, **kwargs)

    def open(
        self, original: Method, file: str, mode: str = "r", *args: object, **kwargs: object
    ) -> object:
        how = "r" if kwargs.get("opener") else mode  # an opener comes back through os.open
        return self.access(how, original, file, mode, *args, **kwargs)

    def open_descriptor(
        self, original: Method, path: str, flags: int, *args: object, **kwargs: object
    ) -> object:
        if flags & WRITING and flags & os.O_DIRECTORY:  # O_TMPFILE, which makes a nameless file
            return original(self._overlay.copies, flags, *args, **kwargs)
        how = next(mode for bits, mode in _MODES if flags & bits) if flags & WRITING else "r"
        return self.access(how, original, path, flags, *args, **kwargs)

    def _changed_names(self, path: object) -> list[str] | None:
        with stock_functions():
            if not is_path(path) or self._overlay.is_installed(os.fsdecode(path)):
                return None
            return self._overlay.names_in(self._overlay.resolve(os.fsdecode(path)))

    def getcwd(self, original: Callable[[], str]) -> str:
        return original().removeprefix(self._overlay.copies)

    def listdir(self, original: Method, path: str = ".") -> object:
        names = self._changed_names(path)
        return self.access("r", original, path) if names is None else names

    def scandir(self, original: Method, path: str = ".") -> object:
        names = self._changed_names(path)
        return self.access("r", original, path) if names is None else _Entries(path, names)

    def _diverted(self, path: object, dir_fd: int | None) -> str | None:
        """Returns the resolved path, or None for one that the real function may change."""
        real = _resolved(self._overlay, path, dir_fd, follow=False) if is_path(path) else None
        return None if real is None or self._overlay.is_free(real) else real

    def mkdir(
        self, original: Method, path: str, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> None:
        with stock_functions():
            if (real := self._diverted(path, dir_fd)) is None:
                return original(path, mode, dir_fd=dir_fd)
            self._overlay.make_folder(real, mode)

    def remove(
        self, is_folder: bool, original: Method, path: str, *, dir_fd: int | None = None
    ) -> None:
        with stock_functions():
            if (real := self._diverted(path, dir_fd)) is None:
                return original(path, dir_fd=dir_fd)
            self._overlay.remove(real, is_folder=is_folder)

    def rmtree(
        self, original: Method, path: str, ignore_errors: bool = False, *args: Any, **kwargs: Any
    ) -> None:
        """Replaces shutil's own, which walks by descriptor and so would not see the overlay."""
        if os.path.islink(path) or not os.path.isdir(path):  # it raises, or calls the handler
            return original(locate(self._overlay, path, "l"), ignore_errors, *args, **kwargs)
        is_lenient = ignore_errors or args or any(kwargs.values())
        with contextlib.suppress(OSError) if is_lenient else contextlib.nullcontext():
            for entry in list(os.scandir(path)):
                if entry.is_dir(follow_symlinks=False):
                    self.rmtree(original, entry.path)
                else:
                    os.unlink(entry.path)
            os.rmdir(path)

    def rename(self, original: Method, src: str, dst: str, **folders: int | None) -> None:
        with stock_functions():
            source = _resolved(self._overlay, src, folders.get("src_dir_fd"), follow=False)
            target = _resolved(self._overlay, dst, folders.get("dst_dir_fd"), follow=False)
            if self._overlay.is_free(source) and self._overlay.is_free(target):
                return original(src, dst, **folders)
            self._overlay.move(source, target)

    def link(self, original: Method, src: str, dst: str, **options: object) -> None:
        """A copy, since a write through a new hard link would change the old file."""
        if os.path.lexists(dst):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), dst)
        shutil.copy2(src, dst)

    def symlink(self, original: Method, src: str, dst: str, *args: Any, **kwargs: Any) -> None:
        original(src, locate(self._overlay, dst, "xl", kwargs.pop("dir_fd", None)), *args, **kwargs)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        """Finds the modules that the job has written, such as a model's code from the Hub."""
        with stock_functions():
            entries = (entry for entry in path or sys.path if isinstance(entry, str))
            for entry in itertools.filterfalse(self._overlay.is_installed, entries):
                folder = self._overlay.copies + os.path.realpath(entry)
                spec = PathFinder.find_spec(name, [folder]) if os.path.isdir(folder) else None
                real = os.path.join(entry, name.rpartition(".")[2])
                if spec is not None and (spec.loader or not os.path.isdir(real)):
                    if spec.submodule_search_locations is not None:
                        spec.submodule_search_locations = [real]
                    return spec
        return None


def divert_python(patches: Patches, overlay: Overlay) -> None:
    files, partial = _Files(overlay), functools.partial
    in_os: dict[str, Function] = {
        **dict.fromkeys(_READERS, partial(files.access, "r")),
        **dict.fromkeys(("lstat", "readlink"), partial(files.access, "l")),
        **dict.fromkeys(_EDITORS, files.edit),
        **dict.fromkeys(("remove", "unlink"), partial(files.remove, False)),
        **dict.fromkeys(("rename", "replace"), files.rename),
        **{name: getattr(files, name) for name in _OF_THE_SAME_NAME},
        "truncate": partial(files.access, "+"),
        "rmdir": partial(files.remove, True),
        "open": files.open_descriptor,
    }
    table: list[tuple[Any, str, Function]] = [
        *((os, name, around) for name, around in in_os.items() if hasattr(os, name)),
        (builtins, "open", files.open),
        (shutil, "rmtree", files.rmtree),
    ]
    new = {}
    for module, name, around in table:
        original = getattr(module, name)
        new[id(original)] = _Diverted(f"{module.__name__}:{name}", original, around)
    for owner in _holders():
        for name, value in list(vars(owner).items()):
            if id(value.__func__ if type(value) is staticmethod else value) in new:
                patches.set(owner, name, new[id(getattr(owner, name))])
            elif type(value) is FunctionType and new.keys() & map(id, value.__defaults__ or ()):
                defaults = tuple(new.get(id(v), v) for v in value.__defaults__ or ())
                patches.set(value, "__defaults__", defaults)  # as tempfile holds os.unlink
    for name in ("supports_follow_symlinks", "supports_fd", "supports_dir_fd"):
        functions = getattr(os, name)  # shutil looks its functions up in these sets
        patches.set(os, name, functions | {new.get(id(f), f) for f in functions})
    patches.add_finder(files)
    patches.set(tempfile, "tempdir", None)  # so that it reads TMPDIR again


def _holders() -> Iterator[object]:
    """The modules, and a few classes, that may have taken a function already."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and name not in ("posix", "_io"):
            yield module
        if name in ("pathlib", "glob", "tempfile"):
            yield from (value for value in vars(module).values() if isinstance(value, type))
