"""Small requests from a client that is cheap enough to keep the server busy."""

import math
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..content import MANIFEST_TYPE, Item
from ..fault import Fault
from ..units import GIB, KIB, MIB
from .base import Load
from .client import Endpoint

_UNITS = {"": 1, "K": KIB, "M": MIB, "G": GIB}
_TIMEOUT_SECONDS = 30


@dataclass
class Wrk(Load):
    item: Item
    connections: int

    def sampler(self, endpoint: Endpoint, seconds: float) -> Callable[[], int]:
        self._run(endpoint, 1)
        return partial(self._run, endpoint, math.ceil(seconds))

    def _run(self, endpoint: Endpoint, seconds: int) -> int:
        command = ["wrk", "--threads=1", f"--connections={self.connections}"]
        command += [f"--duration={seconds}", f"--timeout={_TIMEOUT_SECONDS}"]
        command += [f"--header=Accept: {MANIFEST_TYPE}", endpoint.url + self.item.path]
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=seconds + _TIMEOUT_SECONDS, check=False
        )
        output = result.stdout + result.stderr
        totals = re.search(r"(\d+) requests in \S+, ([\d.]+)([KMG]?)B read", output)
        if not totals or "Socket errors" in output or "Non-2xx" in output:
            raise Fault(f"wrk reported failures:\n{output}")
        count, received = int(totals[1]), float(totals[2]) * _UNITS[totals[3]]
        if not 0 < count * self.item.size <= received:
            raise Fault(f"wrk received too little:\n{output}")
        return count
