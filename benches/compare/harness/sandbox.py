"""Private namespaces: nothing can reach a network or outlive the run."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .tls import CLIENT_CONFIG

_SCRATCH = "COMPARE_SCRATCH"


def scratch() -> Path | None:
    """The run's directory, or None outside the namespaces."""
    path = os.environ.get(_SCRATCH)
    return Path(path) if path and os.getpid() == 1 else None


def rerun(binary: Path) -> int:
    """Run this command again inside the namespaces and return its status."""
    command = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    if os.geteuid() != 0:
        command.append("--map-root-user")
    # Unwinding is what removes the scratch directory's gigabytes.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # /tmp is often in memory, and some rows need a disk.
    parent = os.environ.get("TMPDIR") or "/var/tmp"
    with tempfile.TemporaryDirectory(
        prefix="pullthru-compare-", dir=parent, ignore_cleanup_errors=True
    ) as directory:
        # Built from nothing, so no proxy or PULLTHRU_* setting changes a default.
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": directory,
            "OPENSSL_CONF": str(CLIENT_CONFIG),
            "PULLTHRU_BIN": str(binary),
            _SCRATCH: directory,
        }
        command += [sys.executable, *sys.argv]
        return subprocess.run(command, env=environment, check=False).returncode


def prepare() -> None:
    """Bring up loopback and allow thousands of connections."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextmanager
def socket_buffers(limit: int) -> Iterator[None]:
    """Cap TCP buffers in this namespace, so the kernel cannot absorb a download."""
    paths = [Path(f"/proc/sys/net/ipv4/tcp_{way}mem") for way in "rw"]
    saved = {path: path.read_text() for path in paths}
    try:
        for path in paths:
            path.write_text(f"4096 16384 {limit}")
        yield
    finally:
        for path, value in saved.items():
            path.write_text(value)
