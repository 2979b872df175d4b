"""pullthru against itself, as its cache grows tenfold."""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ..content import Item
from ..lab import Lab
from ..load.base import CountedLoad
from ..load.client import Endpoint
from ..load.h2load import H2load
from ..results import Goal, Measure
from ..servers.pullthru import Pullthru
from ..servers.upstream import Upstream
from ..units import KIB, MIB
from .cost import Entry, sample

_COUNTS = {"100,000 blobs": 100_000, "10,000 blobs": 10_000}


@dataclass
class _RandomHits(CountedLoad):
    """From memory, also where the kernel drops the files that it finds idle."""

    server: Pullthru
    blobs: Sequence[Item]
    # One, because h2load gives each the same list of paths.
    connections: int = 1

    def run(self, endpoint: Endpoint, count: int) -> None:
        chosen = random.sample(self.blobs, min(count, len(self.blobs)))
        for blob in chosen:
            self.server.page_in(blob)
        H2load(chosen, self.connections, http2=True, streams=32).run(endpoint, count)


def many_blobs(lab: Lab) -> list[Measure]:
    """Time to ready, and the cost of random hits, with 10,000 and 100,000 blobs."""
    large, small = _COUNTS
    ready = [Goal("≤", 2)]
    rebuilt = Measure("Ready, index rebuilt", "s", must=ready, subject=large)
    kept = Measure("Ready, index kept", "s", must=ready, subject=large)
    resident = Measure("Once ready, index kept", "MiB resident", subject=large)
    hits = Measure(
        "Hits on random 1 KiB blobs",
        "requests per CPU second",
        # "The same cost", with room for noise.
        must=[Goal("≥", 0.9, small)],
        subject=large,
    )
    first = lab.content.image("latest", [KIB]).manifest
    with ExitStack() as stack:
        upstream = stack.enter_context(Upstream(lab))
        servers, entries = {}, []
        for name, count in _COUNTS.items():
            server = stack.enter_context(Pullthru(lab, upstream.endpoint))
            server.warm(first)  # Makes the repository known.
            server.stop()
            # The upstream has none of these, so a miss cannot pass for a hit.
            blobs = server.seed(number.to_bytes(KIB) for number in range(count))
            servers[name] = server
            entries.append(Entry(name, server, _RandomHits(server, blobs)))

        for name, server in lab.alternate(list(servers.items())):
            server.drop_index()
            rebuilt.add(name, server.start())
            server.stop()
            kept.add(name, server.start())
            resident.add(name, server.process.resident_bytes() / MIB)
            server.stop()

        for server in servers.values():
            server.start()
        sample(lab, hits, entries)
    return [rebuilt, kept, resident, hits]
