"""The hardware and versions behind a run."""

import os
import platform
import subprocess
from pathlib import Path

from . import tls
from .lab import Settings
from .units import GIB


def describe(settings: Settings, scratch: Path) -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    filesystem = _first_line("findmnt", "-no", "FSTYPE", "--target", str(scratch))
    versions = [
        _first_line(str(settings.binary), "--version"),
        _first_line("nginx", "-v").removeprefix("nginx version: "),
        _first_line("docker-registry", "--version"),
        _first_line("h2load", "--version"),
        _first_line("wrk", "--version").split(" [")[0],
        _first_line("curl", "--version").split(" (")[0],
        _first_line("openssl", "version").split(" (")[0],
    ]
    return f"""\
- Hardware: {_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB, {filesystem}, \
Linux {platform.release()}
- Versions: {"; ".join(versions)}
- Server on core {settings.server_core}; load and upstream on core {settings.load_core}
- TLS: {tls.VERSION}, {tls.CIPHER}, {tls.GROUP}, one ECDSA P-256 certificate"""


def _processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _first_line(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return (result.stdout + result.stderr).partition("\n")[0]
