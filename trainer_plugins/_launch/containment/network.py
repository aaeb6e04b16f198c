"""Judges each request that a Python process makes, below all clients and above TLS."""

import contextlib
import errno
import fcntl
import io
import os
import re
import socket
import weakref
from collections.abc import Iterable

from ..._base import stand_ins
from ..._base.foreign import Method
from ..._base.patching import Patches
from ..._base.stand_ins import StandIn
from ..folder import RunFolder
from .effects import withhold
from .permissions import Host, Permissions

# Set on each socket that this guard watches. It means nothing to a socket, and /proc shows it.
WATCHED = os.O_APPEND
_REQUEST = re.compile(rb"([A-Z]+) (\S+) HTTP/\d\.\d\r\n")
_HOST = re.compile(rb"\r\nhost: *([\w.:\[\]-]+)", re.I)
_WEBSOCKET = re.compile(rb"\r\nupgrade: *websocket", re.I)
_HUB_READING_POSTS = re.compile(rb"/api/(.+/paths-info(/[^/]+)?|validate-yaml)$")
_TLS_HANDSHAKE = b"\x16\x03"
_EMPTY_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_HEAD_BYTES = 2**14
Address = str | tuple[str, int]


class OpenAddresses:
    """Where anything may be sent: name servers, allowed hosts and the job's own servers."""

    def __init__(self, folder: RunFolder, permissions: Permissions) -> None:
        self._folder, self._permissions = folder, permissions
        self.own_servers: set[Address] = set()  # those that have been seen so far

    def include(self, target: Address, peer: Address | None = None) -> bool:
        """`peer` is the other end, which may be a proxy for `target`."""
        if not isinstance(target, str):
            host = Host(*target)
            if host.port == 53 or self._permissions.allows(host):  # 53 is DNS
                return True
        peer = peer or target
        if peer not in self.own_servers and self._folder.listens_at(peer):
            self.own_servers.add(peer)
        return peer in self.own_servers


class NetworkGuard:
    """Reads pass, as does all that goes to the job's own servers or to an allowed host."""

    def __init__(self, folder: RunFolder, permissions: Permissions) -> None:
        self._folder, self._permissions = folder, permissions
        self._open = OpenAddresses(folder, permissions)
        self._passing: weakref.WeakSet[object] = weakref.WeakSet()  # their last request has passed

    def install(self, patches: Patches) -> None:
        plain, tls = "socket:socket", "ssl:SSLSocket"
        sends = (f"{plain}.send", f"{plain}.sendall", f"{tls}.send", f"{tls}.write")
        streams = ("ssl:SSLObject.write", "OpenSSL.SSL:Connection.send")
        table: dict[str, Method] = {
            **dict.fromkeys((f"{plain}.connect", f"{plain}.connect_ex"), _connect),
            **dict.fromkeys(sends, self._send),
            **dict.fromkeys((*streams, "OpenSSL.SSL:Connection.sendall"), self._write),
            f"{plain}.sendmsg": self._send_parts,
            f"{plain}.sendto": self._send_to,
        }
        stand_ins.install(patches, [StandIn(target, around) for target, around in table.items()])

    def _send(self, original: Method, sock: socket.socket, data: bytes, *args: object) -> object:
        if self._passes(sock, data):
            return original(sock, data, *args)
        return None if original.__name__ == "sendall" else memoryview(data).nbytes

    def _send_parts(
        self, original: Method, sock: socket.socket, parts: Iterable[bytes], *args: object
    ) -> object:
        parts = list(parts)
        if len(args) > 2:  # it has an address
            return self._send_to(
                lambda *_: original(sock, parts, *args), sock, b"".join(parts), *args
            )
        if not parts or self._passes(sock, parts[0]):
            return original(sock, parts, *args)
        return sum(map(len, parts))

    def _send_to(self, original: Method, sock: socket.socket, data: bytes, *args: object) -> object:
        if self._open.include(address := _plain(args[-1])):
            _watch(sock)
            return original(sock, data, *args)
        self._withhold("a datagram", address)
        return memoryview(data).nbytes

    def _write(self, original: Method, stream: object, data: bytes, *args: object) -> object:
        """asyncio's TLS has no socket through which we could answer."""
        head = _head(data)
        if request := _REQUEST.match(head):
            host = _host_in(head, 443) or ("unknown", 443)
            if not (_is_a_read(request, head) or self._open.include(host)):
                raise self._refusal(f"a {request[1].decode()}", host)
            self._passing.add(stream)
        elif stream not in self._passing and not getattr(stream, "server_side", False):
            name = getattr(stream, "server_hostname", None) or "unknown"
            if not any(name == host.name for host in self._permissions.hosts):
                raise self._refusal("a connection", (name, 443))
        return original(stream, data, *args)

    def _passes(self, sock: socket.socket, data: bytes) -> bool:
        request = _REQUEST.match(head := _head(data))
        if request is None and sock in self._passing:  # the rest of a request that has passed
            return True
        if sock.fileno() < 0 or not fcntl.fcntl(sock, fcntl.F_GETFL) & WATCHED:
            return True  # a pipe, or the server's end
        is_harmless = _is_a_read(request, head) if request else head.startswith(_TLS_HANDSHAKE)
        peer = _plain(sock.getpeername())
        host = _host_in(head, 443 if hasattr(sock, "server_hostname") else 80) if request else None
        target = peer if host is None or isinstance(peer, str) else host
        if is_harmless or self._open.include(target, peer):
            self._passing.add(sock)
            return True
        if sock.type == socket.SOCK_DGRAM:
            self._withhold("a datagram", peer)
        elif request is None:
            raise self._refusal("a connection", peer)
        else:
            self._withhold(f"a {request[1].decode()}", target)
            _answer_in_place_of_the_peer(sock)
        return False

    def _withhold(self, what: str, target: Address) -> None:
        host = None if isinstance(target, str) else target[0]
        withhold(self._folder, f"{what} to {host or target}", host)

    def _refusal(self, what: str, target: Address) -> OSError:
        self._withhold(what, target)
        return ConnectionAbortedError(errno.ECONNABORTED, "trainer-plugins sends only reads")


def _connect(original: Method, sock: socket.socket, address: object) -> object:
    _watch(sock)
    return original(sock, address)


def _watch(sock: socket.socket) -> None:
    fcntl.fcntl(sock, fcntl.F_SETFL, fcntl.fcntl(sock, fcntl.F_GETFL) | WATCHED)


def _plain(address: object) -> Address:
    if isinstance(address, tuple):
        return address[0], address[1]
    return os.fsdecode(address) if isinstance(address, bytes) else str(address)


def _head(data: bytes) -> bytes:
    view = memoryview(data)
    return view.cast("B")[:_HEAD_BYTES].tobytes().partition(b"\r\n\r\n")[0] + b"\r\n"


def _host_in(head: bytes, default_port: int) -> Address | None:
    if (header := _HOST.search(head)) is None:
        return None
    host = Host.parse(header[1].decode())
    return host.name, host.port or default_port


def _is_a_read(request: re.Match[bytes], head: bytes) -> bool:
    method, route = request[1], request[2].partition(b"?")[0]
    if method == b"POST":
        return bool(_HUB_READING_POSTS.search(route))
    # What follows a proxy's CONNECT is judged in its turn.
    return method in (b"GET", b"HEAD", b"CONNECT") and not _WEBSOCKET.search(head)


def _answer_in_place_of_the_peer(sock: socket.socket) -> None:
    """An empty answer lets a job go on past its webhook or upload."""
    answer = io.BytesIO(_EMPTY_ANSWER)

    class Answered(type(sock)):  # type: ignore[misc]
        __slots__ = ()

        def send(self, data: bytes, *flags: int) -> int:
            return memoryview(data).nbytes

        def sendmsg(self, parts: Iterable[bytes], *rest: object) -> int:
            return sum(map(len, parts))

        def recv(self, size: int, *flags: int) -> bytes:
            return answer.read(size)

        def recv_into(self, buffer: bytearray, *rest: int) -> int:
            return answer.readinto(buffer)

        sendall = send

    with contextlib.suppress(OSError):  # the peer has hung up
        socket.socket.shutdown(sock, socket.SHUT_RDWR)  # which also wakes a client that polls
    sock.__class__ = Answered
