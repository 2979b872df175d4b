"""The stand-in for a remote registry: nginx on the load's core."""

from ..content import Item
from ..lab import Lab
from ..units import KIB
from .nginx import Nginx


class Upstream(Nginx):
    # Its name as a contender: a client that pulls with no mirror.
    name = "direct"

    def __init__(self, lab: Lab, *, bytes_per_second: int = 0) -> None:
        """`bytes_per_second` caps each connection; 0 does not."""
        super().__init__(lab)
        self._rate = bytes_per_second

    def bytes_sent(self, blob: Item) -> int:
        """Counts ended replies only, complete or not."""
        entries = (line.split() for line in self._access_log.read_text().splitlines())
        return sum(int(size) for path, size in entries if path == blob.path)

    def _core(self) -> int:
        return self.lab.settings.load_core

    def _tuning(self) -> str:
        # nginx pauses after each write, so small writes make the cap smooth. Large
        # ones would give every request, and so every range, a free burst.
        write = max(16 * KIB, self._rate // 100) if self._rate else 256 * KIB
        return f"""\
    log_format sent "$uri $body_bytes_sent";
    access_log {self._access_log} sent;
    output_buffers 1 {write};
    limit_rate {self._rate};"""

    def _protocols(self) -> str:
        # The cap is per reply, which is per connection only in HTTP/1.1.
        return "ssl"
