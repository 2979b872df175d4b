"""Work that is counted in requests, not timed, so that no reply is cut short."""

import time
from abc import ABC, abstractmethod

from .client import Endpoint

_MOST_REQUESTS = 5_000_000
_PILOT_SECONDS = 0.2


class Load(ABC):
    connections: int

    @abstractmethod
    def run(self, endpoint: Endpoint, count: int) -> None:
        """Make `count` requests, a multiple of `connections`."""

    def count_for(self, endpoint: Endpoint, seconds: float) -> int:
        """How many requests take about `seconds`. Finding out also warms up."""
        count = self.connections
        while (elapsed := self._time(endpoint, count)) < _PILOT_SECONDS:
            count *= 4
        wanted = min(count * seconds / elapsed, _MOST_REQUESTS)
        return max(1, round(wanted / self.connections)) * self.connections

    def _time(self, endpoint: Endpoint, count: int) -> float:
        """The better of two, since one hiccup would make every sample too short."""
        times = []
        for _ in range(2):
            began = time.monotonic()
            self.run(endpoint, count)
            times.append(time.monotonic() - began)
        return min(times)
