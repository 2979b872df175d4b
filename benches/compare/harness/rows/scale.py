"""pullthru against itself, as its cache grows tenfold."""

from contextlib import ExitStack

from ..lab import Lab
from ..load.h2load import H2load
from ..results import Goal, Measure
from ..servers.pullthru import Pullthru
from ..servers.upstream import Upstream
from ..units import KIB, MIB
from .cost import Entry, sample

_COUNTS = {"100,000 blobs": 100_000, "10,000 blobs": 10_000}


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
    first = lab.content.blob(KIB)
    with ExitStack() as stack:
        upstream = stack.enter_context(Upstream(lab))
        servers, entries = {}, []
        for name, count in _COUNTS.items():
            server = stack.enter_context(Pullthru(lab, upstream.endpoint))
            server.warm(first)  # Makes the repository known.
            server.stop()
            # The upstream has none of these, so a miss cannot pass for a hit.
            blobs = server.seed(number.to_bytes(KIB) for number in range(count))
            # One connection, because h2load gives each the same list of paths.
            load = H2load(blobs, connections=1, http2=True, streams=32)
            servers[name] = server
            entries.append(Entry(name, server, load))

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
