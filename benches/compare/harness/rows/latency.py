"""Whether reads from disk hold up other clients."""

import random
import statistics
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ..content import Item, evict
from ..fault import Fault
from ..lab import Lab
from ..load import curl
from ..load.client import Client
from ..results import Goal, Measure
from ..servers.base import Server
from ..servers.lineup import warmed
from ..units import MIB
from .warm import typical_manifest

_STREAMS = 4
# Many, each pausing at random, so that a stall is sampled as often as it is met.
_PROBES = 16
_MEAN_PAUSE_SECONDS = 0.02


def under_disk_load(lab: Lab) -> list[Measure]:
    """Manifest p99 while four 64 MiB blobs stream, evicted before each download."""
    p99 = Measure(
        "Manifest p99 while blobs stream from cold disk",
        "ms",
        aim=[Goal("<", 1, "nginx")],
    )
    # Beside it, because a server could buy a low p99 by starving the streams.
    speed = Measure("Those streams together", "MiB/s")
    manifest = typical_manifest(lab)
    blobs = [lab.content.blob(64 * MIB) for _ in range(_STREAMS)]
    with warmed(lab, [manifest, *blobs], cold_disk=True) as servers:
        for server in lab.alternate(servers):
            read, began = server.process.bytes_read_from_disk(), time.monotonic()
            # Twice the usual time, because a p99 rests on few of its samples.
            delays, streamed = _run(server, manifest, blobs, 2 * lab.settings.seconds)
            speed.add(server.name, streamed / MIB / (time.monotonic() - began))
            if server.process.bytes_read_from_disk() - read < 0.8 * streamed:
                raise Fault(f"{server.name} read from memory; is TMPDIR on a disk?")
            cuts = statistics.quantiles(delays, n=100, method="inclusive")
            p99.add(server.name, cuts[-1] * 1000)
    return [p99, speed]


def _run(
    server: Server, manifest: Item, blobs: Sequence[Item], seconds: float
) -> tuple[list[float], int]:
    """Every probe's delays, and the bytes streamed."""
    done = threading.Event()
    with ThreadPoolExecutor(_STREAMS + _PROBES) as pool:
        try:
            streams = [pool.submit(_stream, server, blob, done) for blob in blobs]
            probes = [pool.submit(_probe, server, manifest, done) for _ in range(_PROBES)]
            time.sleep(seconds)
        finally:
            done.set()
    delays = [delay for probe in probes for delay in probe.result()]
    return delays, sum(stream.result() for stream in streams)


def _stream(server: Server, blob: Item, done: threading.Event) -> int:
    streamed = 0
    while not done.is_set():
        evict(server.blob_file(blob))
        curl.download(server.endpoint, blob, yielding=True)
        streamed += blob.size
    return streamed


def _probe(server: Server, manifest: Item, done: threading.Event) -> list[float]:
    delays: list[float] = []
    with Client(server.endpoint) as client:
        while not done.wait(random.expovariate(1 / _MEAN_PAUSE_SECONDS)) or not delays:
            began = time.perf_counter()
            client.get(manifest)
            delays.append(time.perf_counter() - began)
    return delays
