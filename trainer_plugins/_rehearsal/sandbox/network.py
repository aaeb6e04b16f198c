"""Judges each request that a Python process makes, below all clients and above TLS."""

import contextlib
import errno
import fcntl
import io
import os
import socket
import weakref
from collections.abc import Iterable
from typing import Any

from trainer_plugins._core import stand_ins
from trainer_plugins._core.foreign import Method
from trainer_plugins._core.patching import Patches

from ..folder import RunFolder
from .effects import withhold
from .permissions import Host, Permissions
from .reads import HEAD_BYTES, Reads, Request

# Set on each socket that this guard watches. It means nothing to a socket, and /proc shows it.
WATCHED = os.O_APPEND
_TLS_HANDSHAKE = b"\x16\x03"
_EMPTY_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
Address = str | tuple[str, int]


class OpenAddresses:
    """Knows where anything may be sent: name servers, allowed hosts and the job's own servers."""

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
    """Wraps the functions by which Python sends, and withholds all but reads.

    It judges a request by the first bytes that a client writes. The rest of that request then
    passes with it. Anything may go to the job's own servers and to an allowed host.
    """

    def __init__(self, folder: RunFolder, permissions: Permissions) -> None:
        self._folder, self._permissions = folder, permissions
        self._open, self._reads = OpenAddresses(folder, permissions), Reads()
        self._passing: weakref.WeakSet[object] = weakref.WeakSet()  # their last request has passed

    def install(self, patches: Patches) -> None:
        plain, tls = "socket:socket", "ssl:SSLSocket"
        sends = (f"{plain}.send", f"{plain}.sendall", f"{tls}.send", f"{tls}.write")
        streams = ("ssl:SSLObject.write", "OpenSSL.SSL:Connection.send")
        receives = (
            *(f"{plain}.recv", f"{plain}.recv_into", f"{tls}.read", "ssl:SSLObject.read"),
            *("OpenSSL.SSL:Connection.recv", "OpenSSL.SSL:Connection.recv_into"),
        )
        table: dict[str, Method] = {
            **dict.fromkeys(receives, self._receive),
            **dict.fromkeys((f"{plain}.connect", f"{plain}.connect_ex"), _connect),
            **dict.fromkeys(sends, self._send),
            **dict.fromkeys((*streams, "OpenSSL.SSL:Connection.sendall"), self._write),
            f"{plain}.sendmsg": self._send_parts,
            f"{plain}.sendto": self._send_to,
        }
        stand_ins.install(patches, stand_ins.stand_ins_for(table))

    def _receive(self, original: Method, stream: object, *args: Any, **kwargs: Any) -> object:
        """The original returns the bytes, or the count of those that it has put in a buffer."""
        result = data = original(stream, *args, **kwargs)
        if self._reads.awaits(stream):
            if isinstance(result, int):
                buffer = next(a for a in (*args, *kwargs.values()) if not isinstance(a, int))
                data = memoryview(buffer).cast("B")[:result]
            self._reads.hear(stream, bytes(data[:HEAD_BYTES]))
        return result

    def _send(self, original: Method, sock: socket.socket, data: bytes, *args: object) -> object:
        if self._passes(sock, data):
            return original(sock, data, *args)
        return None if original.__name__ == "sendall" else memoryview(data).nbytes

    def _send_parts(
        self, original: Method, sock: socket.socket, parts: Iterable[bytes], *args: object
    ) -> object:
        parts = list(parts)
        if len(args) > 2:  # it has an address
            data = b"".join(parts)
            return self._send_to(lambda *_: original(sock, parts, *args), sock, data, *args)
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
        if request := Request.at_the_start_of(data, 443):
            host = request.host or ("unknown", 443)
            if not (self._reads.include(request) or self._open.include(host)):
                raise self._refusal(f"a {request.method}", host)
            self._passing.add(stream)
            self._reads.expect_an_answer(stream)
        elif stream not in self._passing and not getattr(stream, "server_side", False):
            name = getattr(stream, "server_hostname", None) or "unknown"
            if not any(name == host.name for host in self._permissions.hosts):
                raise self._refusal("a connection", (name, 443))
        return original(stream, data, *args)

    def _passes(self, sock: socket.socket, data: bytes) -> bool:
        request = Request.at_the_start_of(data, 443 if hasattr(sock, "server_hostname") else 80)
        if request is None and sock in self._passing:  # the rest of a request that has passed
            return True
        if sock.fileno() < 0 or not fcntl.fcntl(sock, fcntl.F_GETFL) & WATCHED:
            return True  # a pipe, or the server's end
        is_a_handshake = memoryview(data).cast("B")[:2] == _TLS_HANDSHAKE
        is_harmless = self._reads.include(request) if request else is_a_handshake
        target = peer = _plain(sock.getpeername())
        if request and request.host and not isinstance(peer, str):
            target = request.host
        if is_harmless or self._open.include(target, peer):
            self._passing.add(sock)
            if request:
                self._reads.expect_an_answer(sock)
            return True
        if sock.type == socket.SOCK_DGRAM:
            self._withhold("a datagram", peer)
        elif request is None:
            raise self._refusal("a connection", peer)
        else:
            self._withhold(f"a {request.method}", target)
            _answer_in_place_of_the_peer(sock)
        return False

    def _withhold(self, what: str, target: Address) -> None:
        host = None if isinstance(target, str) else target[0]
        withhold(self._folder, f"{what} to {host or target}", host)

    def _refusal(self, what: str, target: Address) -> OSError:
        self._withhold(what, target)
        return ConnectionAbortedError(errno.ECONNABORTED, "trainer-plugins sends only reads")


def _connect(original: Method, sock: socket.socket, address: object) -> object:
    """A signal can end the wait for the supervisor. Python then takes the socket for connected."""
    _watch(sock)
    while True:
        with contextlib.suppress(InterruptedError):
            error = original(sock, address)  # `connect_ex` returns it
            if error != errno.EINTR and (error or _is_connected(sock)):
                return error


def _is_connected(sock: socket.socket) -> bool:
    if sock.type != socket.SOCK_STREAM:  # A datagram's socket may have no peer, as with port 0.
        return True
    try:
        socket.socket.getpeername(sock)
    except OSError as error:
        return error.errno != errno.ENOTCONN
    return True


def _watch(sock: socket.socket) -> None:
    fcntl.fcntl(sock, fcntl.F_SETFL, fcntl.fcntl(sock, fcntl.F_GETFL) | WATCHED)


def _plain(address: object) -> Address:
    if isinstance(address, tuple):
        return address[0], address[1]
    return os.fsdecode(address) if isinstance(address, bytes) else str(address)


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
