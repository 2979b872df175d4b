"""One download at full speed."""

import subprocess

from ..content import Item
from ..fault import Fault
from .client import Endpoint


def download(endpoint: Endpoint, blob: Item, *, yielding: bool = False) -> float:
    """Return the seconds taken. A `yielding` download delays no other client."""
    command = ["chrt", "--idle", "0"] if yielding else []
    command += ["curl", "--disable", "--silent", "--show-error", "--http1.1"]
    command += ["--cacert", str(endpoint.ca), "--max-time", "120"]
    command += ["--write-out", "%{http_code} %{size_download} %{time_total}"]
    command += ["--output", "/dev/null", endpoint.url + blob.path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    fields = result.stdout.split()
    if result.returncode != 0 or fields[:2] != ["200", str(blob.size)]:
        raise Fault(
            f"{blob.path}: expected 200 and {blob.size} bytes, "
            f"got {fields[:2]} {result.stderr.strip()}"
        )
    return float(fields[2])
