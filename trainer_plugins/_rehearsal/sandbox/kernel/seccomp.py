"""Has Linux ask another process before it makes certain system calls."""

import ctypes
import fcntl
import os
import re
import struct
import sys
from typing import NamedTuple

from ..permissions import WRITING
from .libc import NO_NEW_PRIVILEGES, call

Place = tuple[int | None, int | None]  # the arguments that hold a folder's descriptor, and a path


class Call(NamedTuple):
    """A system call. With `only_if`, we are asked only if that argument has one of those bits."""

    name: str
    x86_64: int | None
    aarch64: int | None
    changes: tuple[Place, ...] = ()
    only_if: tuple[int, int] | None = None


_ANY = 2**32 - 1
_FIRST, _SECOND, _AT, _OPEN_FILE = (None, 0), (None, 1), (0, 1), (0, None)
_CALLS = (
    Call("connect", 42, 203),
    Call("sendto", 44, 206, only_if=(5, _ANY)),
    Call("execve", 59, 221),
    Call("kill", 62, 129, only_if=(1, _ANY)),
    Call("kill", 200, 130, only_if=(1, _ANY)),  # tkill
    Call("kill", 234, 131, only_if=(2, _ANY)),  # tgkill
    Call("kill", 129, 138, only_if=(1, _ANY)),  # rt_sigqueueinfo
    Call("kill", 297, 240, only_if=(2, _ANY)),  # rt_tgsigqueueinfo
    Call("pidfd_send_signal", 424, 424, only_if=(1, _ANY)),
    Call("open", 2, None, (_FIRST,), (1, WRITING)),
    Call("creat", 85, None, (_FIRST,)),
    Call("open", 257, 56, (_AT,), (2, WRITING)),
    *(Call("make", number, None, (_FIRST,)) for number in (83, 133)),  # mkdir, mknod
    *(Call("make", number, None, (_SECOND,)) for number in (86, 88)),  # link, symlink
    Call("make", 258, 34, (_AT,)),  # mkdirat
    Call("make", 259, 33, (_AT,)),  # mknodat
    Call("make", 265, 37, ((2, 3),)),  # linkat
    Call("make", 266, 36, ((1, 2),)),  # symlinkat
    Call("rename", 82, None, (_FIRST, _SECOND)),
    Call("rename", 264, 38, (_AT, (2, 3))),
    Call("rename", 316, 276, (_AT, (2, 3))),
    *(Call("remove", number, None, (_FIRST,)) for number in (84, 87)),  # rmdir, unlink
    Call("remove", 263, 35, (_AT,)),
    *(Call("edit", number, None, (_FIRST,)) for number in (90, 92, 94)),  # chmod, chown, lchown
    Call("edit", 76, 45, (_FIRST,)),  # truncate
    Call("edit", 188, 5, (_FIRST,)),  # setxattr
    Call("edit", 197, 14, (_FIRST,)),  # removexattr
    Call("edit", 91, 52, (_OPEN_FILE,)),  # fchmod
    Call("edit", 93, 55, (_OPEN_FILE,)),  # fchown
    Call("edit", 268, 53, (_AT,)),  # fchmodat
    Call("edit", 452, 452, (_AT,)),  # fchmodat2
    Call("edit", 260, 54, (_AT,)),  # fchownat
    Call("edit", 280, 88, (_AT,)),  # utimensat
)
# Each processor's mark in a filter's input, and its number for seccomp().
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
_MACHINE = os.uname().machine
_BY_NUMBER = {getattr(c, _MACHINE): c for c in _CALLS if getattr(c, _MACHINE, None) is not None}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _WITH_LISTENER = 1, 8
# From Linux 5.19: once we have a notification, only a fatal signal ends its wait.
_WAIT_KILLABLE = 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1


def install(*, on_writes: bool) -> list[int]:
    """The descriptor on which to answer, or none where the kernel cannot ask."""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if sys.platform != "linux" or _MACHINE not in _MACHINES or release < (5, 5):
        return []
    architecture, seccomp = _MACHINES[_MACHINE]
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _ALLOW)]
    steps.append((_LOAD, 0, 0, 0))
    for number, watched in _BY_NUMBER.items():
        body = [(_RETURN, 0, 0, _ASK)]
        if watched.only_if:
            argument, bits = watched.only_if
            test = [(_LOAD, 0, 0, 16 + 8 * argument), (_IF_ANY_BIT, 0, 1, bits)]
            body = [*test, *body, (_RETURN, 0, 0, _ALLOW)]
        if on_writes or not watched.changes:
            steps += [(_IF_EQUAL, 0, len(body), number), *body]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    flags = _WITH_LISTENER | (_WAIT_KILLABLE if release >= (5, 19) else 0)
    try:
        call("prctl", NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        return [call("syscall", seccomp, _SET_FILTER, flags, program)]
    except OSError:  # as under gVisor, or where a container's manager listens already
        return []


class Notification(NamedTuple):
    """A thread that waits in a call."""

    number: int
    thread: int
    call: Call
    arguments: tuple[int, ...]

    @classmethod
    def receive(cls, listener: int) -> "Notification":
        fcntl.ioctl(listener, _RECEIVE, buffer := bytearray(80))
        number, thread, _, call_number, _, _, *arguments = struct.unpack("QIIiIQ6Q", buffer)
        return cls(number, thread, _BY_NUMBER[call_number], tuple(arguments))

    def answer(self, listener: int, error: int | None) -> None:
        """None lets the call go on. Any number is its errno, and 0 a success that did nothing."""
        flags = _CONTINUE if error is None else 0
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", self.number, 0, -(error or 0), flags))

    def integer(self, argument: int) -> int:
        return ctypes.c_int(self.arguments[argument]).value

    def memory(self, argument: int, size: int) -> bytes:
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, self.arguments[argument])

    def path(self, place: Place) -> str:
        """Absolute, with its links unresolved."""
        folder, name = place
        has_name = name is not None and self.arguments[name] != 0
        text = os.fsdecode(self.memory(name or 0, 4096).partition(b"\0")[0]) if has_name else ""
        if text.startswith("/"):
            return text
        base = "cwd" if folder is None or self.integer(folder) < 0 else f"fd/{self.integer(folder)}"
        return os.path.join(os.readlink(f"/proc/{self.thread}/{base}"), text).rstrip("/") or "/"
