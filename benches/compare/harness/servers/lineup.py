"""Which servers take part in a row. pullthru always comes first."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from ..content import Item
from ..lab import Lab
from .base import Server
from .distribution import Distribution
from .nginx import Nginx
from .pullthru import Pullthru
from .upstream import Upstream

Maker = Callable[[], Server]


def mirrors(lab: Lab, upstream: Upstream, *, tls: bool = True) -> list[Maker]:
    """The servers that can start empty."""
    ours = partial(Pullthru, lab, upstream.endpoint, tls=tls)
    theirs = partial(Distribution, lab, upstream.endpoint, tls=tls)
    return [ours] if lab.settings.alone else [ours, theirs]


def everyone(
    lab: Lab, upstream: Upstream, *, tls: bool = True, cold_disk: bool = False
) -> list[Maker]:
    makers = mirrors(lab, upstream, tls=tls)
    if not lab.settings.alone:
        makers.insert(1, partial(Nginx, lab, tls=tls, cold_disk=cold_disk))
    return makers


@contextmanager
def warmed(
    lab: Lab, items: Sequence[Item], *, tls: bool = True, cold_disk: bool = False
) -> Iterator[list[Server]]:
    """Every server, running, with `items` cached."""
    with ExitStack() as stack:
        upstream = stack.enter_context(Upstream(lab))
        makers = everyone(lab, upstream, tls=tls, cold_disk=cold_disk)
        servers = [stack.enter_context(make()) for make in makers]
        for server in servers:
            for item in items:
                server.warm(item)
        yield servers
