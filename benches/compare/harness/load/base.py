"""What every load generator offers."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from .client import Endpoint

_MOST_REQUESTS = 5_000_000
_PILOT_SECONDS = 0.2


class Load(ABC):
    @abstractmethod
    def sampler(self, endpoint: Endpoint, seconds: float) -> Callable[[], int]:
        """Warm up. Each call of the result loads for about `seconds`, and counts replies."""


class CountedLoad(Load):
    """Counted in requests, not timed, so that no reply is cut short."""

    connections: int

    @abstractmethod
    def run(self, endpoint: Endpoint, count: int) -> None:
        """Make `count` requests, a multiple of `connections`."""

    def sampler(self, endpoint: Endpoint, seconds: float) -> Callable[[], int]:
        count = self._count_for(endpoint, seconds)

        def sample() -> int:
            self.run(endpoint, count)
            return count

        return sample

    def _count_for(self, endpoint: Endpoint, seconds: float) -> int:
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
