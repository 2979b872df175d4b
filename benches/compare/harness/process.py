"""A child process pinned to one core, and what it has cost."""

import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from .units import KIB


class Process:
    def __init__(
        self,
        command: Sequence[str],
        core: int,
        log: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        with log.open("ab") as output:
            self._child = subprocess.Popen(
                ["taskset", "--cpu-list", str(core), *command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
            )
        self.pid = self._child.pid

    def running(self) -> bool:
        return self._child.poll() is None

    def stop(self) -> None:
        self._child.terminate()
        try:
            self._child.wait(timeout=30)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()

    def cpu_seconds(self) -> float:
        """User and system time of all threads, ended ones too, and live children."""
        return sum(time.clock_gettime(_cpu_clock(pid)) for pid in _family(self.pid))

    def resident_bytes(self) -> int:
        return self._field("status", "VmRSS") * KIB

    def peak_resident_bytes(self) -> int:
        return self._field("status", "VmHWM") * KIB

    def bytes_read_from_disk(self) -> int:
        return self._field("io", "read_bytes")

    def _field(self, file: str, name: str) -> int:
        lines = Path(f"/proc/{self.pid}/{file}").read_text().splitlines()
        return int(dict(line.split(":", 1) for line in lines)[name].split()[0])


def _cpu_clock(pid: int) -> int:
    """clock_getcpuclockid(3), which Python lacks. /proc counts only 10 ms ticks."""
    return (~pid << 3) | 2


def _family(pid: int) -> list[int]:
    family = [pid]
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        try:
            children = listing.read_text().split()
        except OSError:  # The thread has just ended.
            continue
        for child in children:
            family += _family(int(child))
    return family
