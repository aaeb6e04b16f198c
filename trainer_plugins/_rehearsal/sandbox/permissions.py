"""Defines what a contained job may do, and the guards that can contain it."""

import contextlib
import dataclasses
import enum
import functools
import os
import re
import socket
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlsplit


class Guard(enum.Enum):
    """What protects the files, from the best down."""

    VIEW = "overlay mounts take every write"
    FENCE = "Python diverts its writes, and Landlock or Seatbelt denies all others"
    NONE = "Python diverts its writes, and starts no other program"


WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC  # among the flags of os.open()
# Devices, a process's own settings, and the shared memory of multiprocessing and of torch.
NOT_FILES = re.compile(
    r"/dev/(?!shm/)|/dev/shm/(sem\.|psm_|pym-|torch_\d|__KMP_|nccl-)|/proc/(self|thread-self|\d+)/"
)


class Host(NamedTuple):
    """A host's name or address. With no port, it stands for all of its ports."""

    name: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Host":
        """From a name or an address, with or without a port, or from a URL."""
        is_bare_ipv6 = text.count(":") > 1 and not re.search(r"[/\[]", text)
        address = f"[{text}]" if is_bare_ipv6 else text
        parts = urlsplit(text if "://" in text else f"//{address}")
        if not re.fullmatch(r"[\w.:-]+", parts.hostname or ""):
            raise ValueError(f"{text!r} is not one host, such as localhost or api.example.com")
        return cls(str(parts.hostname), parts.port)

    @classmethod
    def of_url(cls, url: str) -> "Host":
        host = cls.parse(url)
        return cls(host.name, host.port or (443 if url.startswith("https:") else 80))


@dataclasses.dataclass(frozen=True)
class Permissions:
    """`everything` is --allow-writes, `hosts` are --allow-host's, and `memory` is --max-memory."""

    everything: bool = False
    hosts: tuple[Host, ...] = ()
    memory: int | None = None

    def allows(self, target: Host) -> bool:
        """`target` has an allowed host's name, or one of its addresses."""
        name = target.name.removeprefix("::ffff:")
        hosts = (host for host in self.hosts if host.port in (None, target.port))
        return any(name == host.name or name in _addresses(host.name) for host in hosts)


def until_uninterrupted(call: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """A signal can end a call's wait for the supervisor. The call has then had no effect."""
    while True:
        with contextlib.suppress(InterruptedError):
            return call(*args, **kwargs)


@functools.cache
def _addresses(name: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(name, None)}
    except OSError:  # only a proxy knows the name
        return set()
