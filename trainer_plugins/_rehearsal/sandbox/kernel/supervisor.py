"""Decides, for a program in any language, whom it may reach and what it may change."""

import contextlib
import errno
import os
import re
import select
import socket
import struct
import threading
from pathlib import Path

import psutil

from ...folder import RunFolder, is_this_machine
from ..effects import Denied, withhold
from ..elsewhere import ACTORS, READERS, acts_elsewhere
from ..network import WATCHED, Address, OpenAddresses
from ..permissions import NOT_FILES, Permissions
from .seccomp import Notification
from .view import NAME_SERVICES

GO_ON = None
_TO_THE_PROCESS_GROUP = 4  # a flag of pidfd_send_signal


class Supervisor(contextlib.AbstractContextManager["Supervisor"]):
    """A thread of the command that answers seccomp's notifications about the job's system calls.

    The calling thread waits for each answer. A rule returns the errno that the call is to fail
    with, or `GO_ON` to let it run.
    """

    def __init__(self, listener: int, folder: RunFolder, permissions: Permissions) -> None:
        self._listener, self._folder, self._permissions = listener, folder, permissions
        self._open = OpenAddresses(folder, permissions)
        self._refused_here: dict[Address, str] = {}  # a rank may only have come before its server
        self._stop, self._stopper = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def __exit__(self, *exception: object) -> None:
        self._stopper.close()
        self._thread.join()
        self._stop.close()
        for address, program in self._refused_here.items():
            if address not in self._open.own_servers and _is_served(address):
                self._withhold(program, address)

    def _serve(self) -> None:
        rules = {"connect": self._connect, "sendto": self._connect}
        rules |= {"execve": self._execute, "kill": self._kill}
        rules["pidfd_send_signal"] = self._signal_by_descriptor
        events = select.poll()
        for source in (self._listener, self._stop):
            events.register(source, select.POLLIN)
        try:
            while events.poll() == [(self._listener, select.POLLIN)]:
                with contextlib.suppress(FileNotFoundError):  # the thread has gone, or got a signal
                    notification = Notification.receive(self._listener)
                    try:
                        error = rules.get(notification.call.name, self._change)(notification)
                    except (OSError, ValueError, psutil.Error, struct.error):  # unseen, so denied
                        error = errno.EPERM
                    notification.answer(self._listener, error)
        finally:
            os.close(self._listener)  # from now on, the kernel fails each such call

    def _connect(self, notification: Notification) -> int | None:
        descriptor = f"/proc/{notification.thread}/fd/{notification.integer(0)}"
        details = Path(descriptor.replace("/fd/", "/fdinfo/")).read_text().split()
        if int(details[details.index("flags:") + 1], 8) & WATCHED:  # Python judges its requests
            return GO_ON
        pointer = 1 if notification.call.name == "connect" else 4
        address = _address(
            notification.memory(pointer, min(notification.integer(pointer + 1), 128))
        )
        if address is None or self._is_open(address):
            return GO_ON
        process = psutil.Process(notification.thread)
        if not isinstance(address, str):
            if self._only_reads(process):
                return GO_ON
            if pointer == 1 and os.getxattr(descriptor, "system.sockprotoname").startswith(b"UDP"):
                return errno.ENETUNREACH  # libc asks so for a route, and nothing would be sent yet
        program = os.path.basename(process.exe())
        if isinstance(address, str) or is_this_machine(address[0]):
            self._refused_here[address] = program
        else:
            self._withhold(program, address)
        return errno.ECONNREFUSED

    def _is_open(self, address: Address) -> bool:
        path = os.path.realpath(address.strip("\0")) if isinstance(address, str) else ""
        return path.startswith(NAME_SERVICES) or self._open.include(address)

    def _only_reads(self, process: psutil.Process) -> bool:
        """git leaves its connections to helpers, such as git-remote-https."""
        if os.path.basename(process.exe()).partition("-")[0] not in READERS:
            return False
        lines = [member.cmdline() for member in (process, *process.parents())]
        readers = (line for line in lines if line and os.path.basename(line[0]) in READERS)
        return not any(acts_elsewhere(line, self._permissions) for line in readers)

    def _withhold(self, program: str, address: Address) -> None:
        host = None if isinstance(address, str) else address[0].removeprefix("::ffff:")
        withhold(self._folder, f"a connection of `{program}` to {host or address!s}", host)

    def _execute(self, notification: Notification) -> int | None:
        """For a program that is called by its path, and so goes around its stand-in."""
        path = Path(notification.path((None, 0)).removeprefix(str(self._folder.view)))
        if path.name not in ACTORS or path.parent == self._folder.programs or not path.is_file():
            return GO_ON
        withhold(self._folder, f"`{path.name}`")
        return errno.EACCES

    def _kill(self, notification: Notification) -> int | None:
        return self._signal(notification, notification.integer(0))

    def _signal_by_descriptor(self, notification: Notification) -> int | None:
        """The descriptor is a pidfd, or a folder of /proc, which is what `killall` opens."""
        descriptor = f"/proc/{notification.thread}/fd/{notification.integer(0)}"
        if not os.path.lexists(descriptor):  # The call names its own process, or fails.
            return GO_ON
        details = Path(descriptor.replace("/fd/", "/fdinfo/")).read_text()
        in_proc = re.search(r"/proc/(\d+)$", os.readlink(descriptor))
        pid = re.search(r"^Pid:\s+(\d+)", details, re.M) or in_proc
        if pid is None:  # Its process has ended.
            return GO_ON
        is_to_its_group = notification.integer(3) & _TO_THE_PROCESS_GROUP
        return self._signal(notification, -int(pid[1]) if is_to_its_group else int(pid[1]))

    def _signal(self, notification: Notification, target: int) -> int | None:
        """`pkill python` would end the user's real training too. A negative target is a group."""
        is_its_own = os.path.exists(f"/proc/{notification.thread}/task/{target}")
        if target == 0 or is_its_own or not os.path.exists(f"/proc/{abs(target)}"):
            return GO_ON
        ours = {process.pid for process in self._folder.processes()}
        if any(os.path.exists(f"/proc/{pid}/task/{target}") for pid in ours):
            return GO_ON
        if target < -1 and os.getsid(-target) in {*ours, os.getsid(notification.thread)}:
            return GO_ON
        if target > 0 and psutil.Process(target).status() == psutil.STATUS_ZOMBIE:
            return GO_ON
        withhold(self._folder, "a signal to another process")
        return 0

    def _change(self, notification: Notification) -> int | None:
        """Landlock would deny most of these too, but tell nobody."""
        name = notification.call.name
        for number, place in enumerate(notification.call.changes):
            if NOT_FILES.match(path := notification.path(place)) or not path.startswith("/"):
                continue
            parent, last = os.path.split(path.rstrip("/"))
            is_followed = name in ("open", "creat", "edit")
            real = os.path.realpath(path) if is_followed else f"{os.path.realpath(parent)}/{last}"
            exists = os.path.lexists(real)
            if NOT_FILES.match(real) or Path(real).is_relative_to(self._folder.path.parent):
                continue
            flags = notification.integer((place[1] or 0) + 1) if name == "open" else 0
            if name == "creat" or flags & os.O_CREAT:
                fails_anyway = not os.path.isdir(os.path.dirname(real))
            else:
                fails_anyway = exists if name == "make" else not exists and number == 0
            if fails_anyway:
                return GO_ON
            if not re.search(r"/__pycache__(/|$)", real):  # Python goes on without its cache
                self._folder.post_once(Denied(real), real)
            return errno.EACCES
        return GO_ON


def _address(raw: bytes) -> Address | None:
    """None for a family that reaches nobody, such as netlink."""
    (family,), (port,) = struct.unpack_from("H", raw), struct.unpack_from("!H", raw.ljust(4), 2)
    if family == socket.AF_UNIX:  # an abstract name starts with a zero
        return os.fsdecode(raw[2:3] + raw[3:].partition(b"\0")[0])
    if family not in (socket.AF_INET, socket.AF_INET6):
        return None
    return socket.inet_ntop(family, raw[4:8] if family == socket.AF_INET else raw[8:24]), port


def _is_served(address: Address) -> bool:
    """Whether another program on this machine would have answered."""
    if isinstance(address, str):
        return os.path.exists(address)
    ends = psutil.net_connections()
    return any(end.laddr and end.laddr[1] == address[1] and not end.raddr for end in ends)
