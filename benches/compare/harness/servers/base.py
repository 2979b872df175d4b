"""What all servers share: ports, a directory, starting and stopping."""

import http.client
import shutil
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import ClassVar, Self

from ..content import Item
from ..fault import Fault
from ..lab import Lab
from ..load.client import Client, Endpoint
from ..process import Process

_PATIENCE_SECONDS = 120


class Server(ABC):
    """Runs for the length of a `with` block, which then removes its files."""

    name: ClassVar[str]
    process: Process

    def __init__(self, lab: Lab, *, tls: bool = True) -> None:
        self.lab = lab
        self.endpoint = Endpoint(lab.port(), lab.identity.ca if tls else None)
        self.directory = lab.directory / f"{self.name}-{self.endpoint.port}"
        self.directory.mkdir()
        self.log = self.directory / "output.log"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.stop()
        if isinstance(error, Exception):
            self._show_log()
        shutil.rmtree(self.directory)

    def start(self) -> float:
        """Start, and return the seconds until ready."""
        began = time.monotonic()
        self.process = self._launch()
        try:
            self._await("become ready", self._ready)
        except Fault:
            self.stop()
            self._show_log()
            raise
        return time.monotonic() - began

    def stop(self) -> None:
        self.process.stop()

    def warm(self, item: Item) -> None:
        """Pull `item` into the cache, and check the digest of the cached reply."""
        with Client(self.endpoint) as client:
            client.get(item)
            if "/blobs/" in item.path:
                self.await_stored(item)
            client.get(item)

    def await_stored(self, blob: Item) -> None:
        """A mirror may finish its reply before it has stored the blob."""
        self._await("store a blob", self.blob_file(blob).exists)

    @abstractmethod
    def blob_file(self, blob: Item) -> Path:
        """The file that the server reads to serve `blob`."""

    @abstractmethod
    def _launch(self) -> Process: ...

    def _ready(self) -> bool:
        return answers(self.endpoint, "/v2/")

    def _await(self, event: str, happened: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not happened():
            if not self.process.running() or time.monotonic() > deadline:
                raise Fault(f"{self.name} did not {event}")
            time.sleep(0.005)

    def _show_log(self) -> None:
        for line in self.log.read_text(errors="replace").splitlines()[-5:]:
            print(f"  {self.name}: {line[:400]}", file=sys.stderr)


def answers(endpoint: Endpoint, path: str) -> bool:
    connection = endpoint.connection()
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
