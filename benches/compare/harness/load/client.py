"""A plain HTTP/1.1 client, for work that needs control more than speed."""

import hashlib
import http.client
import ssl
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from ..content import MANIFEST_TYPE, Item
from ..fault import Fault
from ..units import KIB

_HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Endpoint:
    """A port on loopback, with TLS if there is a CA."""

    port: int
    ca: Path | None

    @property
    def address(self) -> str:
        return f"{_HOST}:{self.port}"

    @property
    def url(self) -> str:
        return f"{'https' if self.ca else 'http'}://{self.address}"

    def connection(self) -> http.client.HTTPConnection:
        if self.ca is None:
            return http.client.HTTPConnection(self.address, timeout=_TIMEOUT_SECONDS)
        return http.client.HTTPSConnection(
            self.address, timeout=_TIMEOUT_SECONDS, context=_context(self.ca)
        )


class Client:
    """One connection. Every reply's status, size and digest are checked."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._connection = endpoint.connection()

    def __enter__(self) -> Self:
        self._connection.connect()
        return self

    def __exit__(self, *error: object) -> None:
        self._connection.close()

    def resumed(self) -> bool:
        socket = self._connection.sock
        return isinstance(socket, ssl.SSLSocket) and bool(socket.session_reused)

    def get(self, item: Item) -> None:
        self.ask(item)
        reply = self.reply(item)
        while reply.advance():
            pass

    def ask(self, item: Item) -> None:
        self._connection.request("GET", item.path, headers={"Accept": MANIFEST_TYPE})

    def reply(self, item: Item) -> "Reply":
        response = self._connection.getresponse()
        if response.status != 200:
            raise Fault(f"{item.path}: {response.status} {response.read(400)!r}")
        return Reply(item, response)


class Reply:
    def __init__(self, item: Item, response: http.client.HTTPResponse) -> None:
        self._item = item
        self._response = response
        self._digest = hashlib.sha256()
        self._size = 0

    def advance(self) -> bool:
        """Read a piece. Returns False once the whole body has proved right."""
        if piece := self._response.read(128 * KIB):
            self._digest.update(piece)
            self._size += len(piece)
            return True
        got = Item(self._item.path, self._digest.hexdigest(), self._size)
        if got != self._item:
            raise Fault(f"expected {self._item}, got {got}")
        return False


@cache
def _context(ca: Path) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca)
