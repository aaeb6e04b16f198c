"""Tells an HTTP request that only reads from one that may carry the job's data away."""

import os
import re
import sys
import weakref
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from .permissions import Host

HEAD_BYTES = 2**15  # that are read of a request or an answer
_REQUEST = re.compile(rb"([A-Z]+) (\S+) HTTP/\d\.\d\r\n")
_HOST = re.compile(rb"\r\nhost: *([\w.:\[\]-]+)", re.I)
_BODY = re.compile(rb"\r\n(content-length: *0*[1-9]|transfer-encoding:|upgrade: *websocket)", re.I)
_LOCATION = re.compile(rb"\r\nlocation: *[^?\s]*\?([^#\r]*)", re.I)
_HUB_READING_POSTS = re.compile(rb"/api/(.+/paths-info(/[^/]+)?|validate-yaml)$")
_HUB_DOMAINS = ("huggingface.co", "hf.co")


def is_the_hub(host: Host) -> bool:
    """Or the mirror that the Hub's client has been told to use."""
    constants = sys.modules.get("huggingface_hub.constants")
    endpoint = getattr(constants, "ENDPOINT", None) or os.environ.get("HF_ENDPOINT")
    is_the_mirror = bool(endpoint) and host == Host.of_url(str(endpoint))
    return is_the_mirror or ".".join(host.name.split(".")[-2:]) in _HUB_DOMAINS


class Request(NamedTuple):
    method: str
    route: bytes
    query: bytes
    host: tuple[str, int] | None
    has_a_body: bool

    @classmethod
    def at_the_start_of(cls, data: bytes, default_port: int) -> "Request | None":
        head = memoryview(data).cast("B")[:HEAD_BYTES].tobytes().partition(b"\r\n\r\n")[0] + b"\r\n"
        if (line := _REQUEST.match(head)) is None:
            return None
        host = None
        if header := _HOST.search(head):
            name, port = Host.parse(header[1].decode())
            host = name, port or default_port
        route, _, query = line[2].partition(b"?")
        return cls(line[1].decode(), route, query, host, bool(_BODY.search(head)))


class Reads:
    """Decides whether a request only reads.

    It also reads the head of each answer, since a query that came in a redirect is the server's
    own.
    """

    def __init__(self) -> None:
        self._redirects: set[bytes] = set()  # their queries
        self._heads: weakref.WeakKeyDictionary[object, bytes] = weakref.WeakKeyDictionary()

    def include(self, request: Request) -> bool:
        is_to_the_hub = request.host is not None and is_the_hub(Host(*request.host))
        if request.method == "POST":
            return is_to_the_hub and bool(_HUB_READING_POSTS.search(request.route))
        # What follows a proxy's CONNECT is judged in its turn.
        if request.method not in ("GET", "HEAD", "CONNECT") or request.has_a_body:
            return False
        return not request.query or is_to_the_hub or _plain(request.query) in self._redirects

    def expect_an_answer(self, stream: object) -> None:
        self._heads[stream] = b""

    def awaits(self, stream: object) -> bool:
        return stream in self._heads

    def hear(self, stream: object, data: bytes) -> None:
        head, end, _ = (self._heads.pop(stream) + data).partition(b"\r\n\r\n")
        if not end and len(head) < HEAD_BYTES:
            self._heads[stream] = head
        elif location := _LOCATION.search(head):
            self._redirects.add(_plain(location[1].strip()))


def _plain(query: bytes) -> bytes:
    """Each client quotes a redirect's address in its own way."""
    return unquote_to_bytes(query.replace(b"+", b" ")).replace(b"+", b" ")
