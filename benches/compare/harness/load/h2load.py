"""Many requests at full speed, over connections that stay open."""

import random
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from .. import tls
from ..content import MANIFEST_TYPE, Item
from ..fault import Fault
from .base import CountedLoad
from .client import Endpoint

_TIMEOUT_SECONDS = 600


@dataclass
class H2load(CountedLoad):
    """Requests for `items`, which must all have one size."""

    items: Sequence[Item]
    connections: int
    http2: bool = False
    streams: int = 1

    def run(self, endpoint: Endpoint, count: int) -> None:
        chosen = random.sample(self.items, min(count, len(self.items)))
        result = subprocess.run(
            self._command(count),
            input="".join(f"{endpoint.url}{item.path}\n" for item in chosen),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
        for expected in self._expectations(endpoint, count):
            if expected not in result.stdout:
                raise Fault(f"h2load did not report {expected!r}:\n{result.stdout}")

    def _command(self, count: int) -> list[str]:
        command = ["h2load", "--input-file=-", f"--requests={count}"]
        command += [f"--clients={self.connections}"]
        command += [f"--max-concurrent-streams={self.streams}"]
        command += [f"--tls13-ciphers={tls.CIPHER}", f"--groups={tls.GROUP}"]
        command += [f"--header=accept: {MANIFEST_TYPE}"]
        command += ["--npn-list=h2" if self.http2 else "--h1"]
        return command

    def _expectations(self, endpoint: Endpoint, count: int) -> list[str]:
        expected = [
            f" {count} succeeded, 0 failed, 0 errored, 0 timeout",
            f"status codes: {count} 2xx, 0 3xx, 0 4xx, 0 5xx",
            f"({count * self.items[0].size}) data",
        ]
        if endpoint.ca:
            expected += [f"TLS Protocol: {tls.VERSION}", f"Cipher: {tls.CIPHER}"]
            expected += [f"Server Temp Key: {tls.GROUP}"]
        if self.http2:
            expected += ["Application protocol: h2"]
        return expected
