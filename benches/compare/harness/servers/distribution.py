"""CNCF distribution (`docker-registry`) as a pull-through cache."""

import json
import os
from pathlib import Path

from ..content import REPOSITORY, Item
from ..lab import Lab
from ..load.client import Endpoint
from ..process import Process
from .base import Server


class Distribution(Server):
    name = "docker-registry"

    def __init__(self, lab: Lab, upstream: Endpoint, *, tls: bool = True) -> None:
        super().__init__(lab, tls=tls)
        self._data = self.directory / "data"
        listener: dict[str, object] = {"addr": self.endpoint.address}
        if tls:
            cert, key = str(lab.identity.cert), str(lab.identity.key)
            listener["tls"] = {"certificate": cert, "key": key}
        config = {
            "version": "0.1",
            # Leaves the access log: one line a request, as the others write.
            "log": {"level": "error"},
            "storage": {
                "filesystem": {"rootdirectory": str(self._data)},
                "cache": {"blobdescriptor": "inmemory"},
            },
            "http": listener,
            "proxy": {"remoteurl": upstream.url},
        }
        self._config = self.directory / "config.yml"
        self._config.write_text(json.dumps(config))

    def blob_file(self, blob: Item) -> Path:
        blobs = self._data / "docker/registry/v2/blobs/sha256"
        return blobs / blob.sha256[:2] / blob.sha256 / "data"

    def await_stored(self, blob: Item) -> None:
        """It links a blob after storing it, and fails requests in between."""
        repository = self._data / "docker/registry/v2/repositories" / REPOSITORY
        link = repository / "_layers/sha256" / blob.sha256 / "link"
        self._await("store a blob", lambda: link.exists() and link.stat().st_size > 0)

    def _launch(self) -> Process:
        return Process(
            ["docker-registry", "serve", str(self._config)],
            self.lab.settings.server_core,
            self.log,
            {**os.environ, "SSL_CERT_FILE": str(self.lab.identity.ca)},
        )
