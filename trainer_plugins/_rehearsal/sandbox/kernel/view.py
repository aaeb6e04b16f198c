"""Gives this process a view of all files in which each change lands in the run's folder."""

import contextlib
import itertools
import os
import re
import shutil
import stat
import struct
import sys
from pathlib import Path

import psutil

from ...folder import RunFolder
from ..permissions import Guard
from .libc import call

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
# The folders of the sockets through which libc looks up hosts and users.
NAME_SERVICES = ("/run/nscd", "/run/systemd/resolve", "/run/systemd/userdb", "/var/lib/sss/pipes")
_SYSTEM_FOLDERS = ("proc", "sys", "dev", "boot", "efi")  # where systemd has automounts of its own
_MAX_ENTRIES = 2000  # in a folder that is rebuilt, since each takes a mount
_LARGEST_COPY = 2**20  # bytes, of a file in such a folder


def enter(folder: RunFolder) -> None:
    """Raises OSError if this machine cannot. The process is then of no further use."""
    if sys.platform != "linux":
        raise OSError("only Linux has overlay mounts")
    if automounts := waiting_automounts():
        raise OSError(f"{automounts[0]} is mounted on demand, which fails in a mount namespace")
    here = Path.cwd()
    view = _View(folder, _enter_namespaces(here))
    view.build([here, *_paths_in_sight()])
    if os.access(here, os.W_OK) and not os.access(view.at(here), os.W_OK):
        raise OSError(f"no overlay can cover {here}")
    os.chroot(view.at(Path("/")))
    os.chdir(here)


def waiting_automounts() -> list[str]:
    """The autofs folders in which a job may look for files, as for a cluster's homes and data."""
    on_top = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    automounts = (point for point, kind in on_top.items() if kind == "autofs")
    return [point for point in automounts if Path(point).parts[1] not in _SYSTEM_FOLDERS]


def _enter_namespaces(here: Path) -> str:
    """Returns the overlay's option that suits the privileges we have."""
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        status = here.stat()
        is_foreign = (status.st_uid, status.st_gid) != (user, group)
        if is_foreign and os.access(here, os.W_OK) and not status.st_mode & stat.S_ISVTX:
            raise OSError("a user namespace cannot copy files of another group") from None
        call("unshare", _NEW_USER | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    is_real_root = Path("/proc/self/uid_map").read_text().split()[2] == str(2**32 - 1)
    return "redirect_dir=on" if is_real_root else "userxattr"


def _paths_in_sight() -> list[Path]:
    """The folders that the job is likely to write in."""
    words = [*psutil.Process().parent().cmdline(), *os.environ.values()]  # type: ignore[union-attr]
    named = (path for word in words for path in re.findall(r"(?:^|(?<=[=:]))/[^:]{1,255}", word))
    return [Path(path) for path in ("/tmp", "/var/tmp", *named)]


class _View:
    """Builds a new root in which each of the machine's folders lies under an overlay mount.

    The overlays' upper layers are in the run's folder. A folder with a mount below it is rebuilt
    entry by entry, and one that no overlay can cover is bound read-only.
    """

    def __init__(self, folder: RunFolder, option: str) -> None:
        self._folder, self._option, self._numbers = folder, option, itertools.count()
        self._has_earlier_files = folder.get(Guard) is not None
        self._mounts = {Path(m.mountpoint): m for m in psutil.disk_partitions(all=True)}
        self._above_mounts = {parent for point in self._mounts for parent in point.parents}

    def at(self, path: Path) -> str:
        """Where `path` is while the view is being built."""
        return f"{self._folder.view}{path}"

    def _copy_of(self, path: Path) -> Path:
        return Path(f"{self._folder.files}{path}")

    def build(self, likely: list[Path]) -> None:
        # An overlay records a deleted folder in an attribute, and fails late where there are none.
        os.setxattr(self._folder.files, "user.probe", b"")
        os.mkdir(self.at(Path("/")))
        call("mount", str(self._folder.files), self.at(Path("/")), None, _BIND, None)
        # A user namespace cannot copy another user's folder up, so we make those on the way.
        for path in map(Path, set(map(os.path.realpath, likely))):
            for parent in reversed([path, *path.parents]):
                if os.path.isdir(parent):
                    self._make_folder(parent)
        self._rebuild(Path("/"))
        self._bind(Path("/proc/sys"))
        if os.path.isdir("/dev/shm"):
            self._cover(Path("/dev/shm"))
        for service in filter(os.path.isdir, NAME_SERVICES):
            self._bind(Path(service))
        workspace = self._folder.path.parent
        call("mount", str(workspace), self.at(workspace), None, _BIND, None)

    def _make_folder(self, path: Path) -> None:
        self._copy_of(path).mkdir(parents=True, exist_ok=True)
        self._copy_of(path).chmod(stat.S_IMODE(path.stat().st_mode) | stat.S_IRWXU)

    def _bind(self, path: Path, *, is_read_only: bool = True) -> None:
        call("mount", str(path), self.at(path), None, _BIND | _RECURSIVE, None)
        if is_read_only:
            attributes = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
            arguments = _AT_FDCWD, self.at(path), _AT_RECURSIVE, attributes, len(attributes)
            call("syscall", _MOUNT_SETATTR, *arguments)

    def _cover(self, path: Path) -> None:
        self._make_folder(path)
        mount = self._mounts.get(path)
        is_foreign = mount and (mount.fstype == "autofs" or "ro" in mount.opts.split(","))
        is_special = str(path) in ("/proc", "/sys", "/dev")
        if is_special or (is_foreign and path not in self._above_mounts):
            self._bind(path, is_read_only=str(path) != "/proc")
        elif path in self._above_mounts:
            self._rebuild(path)
        else:
            self._overlay(path)

    def _overlay(self, path: Path) -> None:
        (work := self._folder.path / "work" / str(next(self._numbers))).mkdir(parents=True)
        layers = {"lowerdir": path, "upperdir": self._copy_of(path), "workdir": work}
        escaped = (name + "=" + re.sub(r"[\\,:]", r"\\\g<0>", str(p)) for name, p in layers.items())
        options = ",".join([*escaped, self._option, "volatile"])
        try:
            call("mount", "overlay", self.at(path), "overlay", 0, options)
        except OSError:  # such as FAT, which no overlay takes
            self._bind(path)

    def _rebuild(self, path: Path) -> None:
        """An overlay cannot lie over a folder with a mount below it, so each entry gets its own."""
        try:
            entries = list(path.iterdir())
        except PermissionError:
            return self._bind(path)
        if len(entries) > _MAX_ENTRIES:
            raise OSError(f"{path} has a mount below it, and over {_MAX_ENTRIES} entries")
        for entry in entries:
            # The job could not use an entry that has gone, or that is closed to us, either.
            with contextlib.suppress(FileNotFoundError, PermissionError, ConnectionError):
                self._add(entry)
        return None

    def _add(self, path: Path) -> None:
        status, copy = path.lstat(), self._copy_of(path)
        if stat.S_ISDIR(status.st_mode):
            return self._cover(path)
        is_small = status.st_size <= _LARGEST_COPY and (status.st_size or path not in self._mounts)
        if self._has_earlier_files and (is_small or not stat.S_ISREG(status.st_mode)):
            return None  # Its copy is as the earlier launch has left it.
        if stat.S_ISLNK(status.st_mode):
            copy.symlink_to(os.readlink(path))
        elif not stat.S_ISREG(status.st_mode):
            return None
        elif is_small:
            shutil.copy(path, copy)
        else:
            copy.touch()
            self._bind(path)
        # The copy's time tells later whether the job has changed it.
        return os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
