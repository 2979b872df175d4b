"""How much work servers do for a second of their own CPU time."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..fault import Fault
from ..lab import Lab
from ..load.base import Load
from ..results import Measure
from ..servers.base import Server


@dataclass(frozen=True)
class Entry:
    name: str
    server: Server
    load: Load


def same_load(servers: Sequence[Server], load: Load) -> list[Entry]:
    return [Entry(server.name, server, load) for server in servers]


def sample(
    lab: Lab, measure: Measure, entries: Sequence[Entry], work_per_request: float = 1
) -> None:
    seconds = lab.settings.seconds
    try:
        samplers = {}
        for entry in entries:
            samplers[entry.name] = entry.load.sampler(entry.server.endpoint, seconds)
        for entry in lab.alternate(entries):
            process = entry.server.process
            before = process.cpu_seconds()
            count = samplers[entry.name]()
            spent = process.cpu_seconds() - before
            measure.add(entry.name, count * work_per_request / spent)
    except Fault as fault:
        raise Fault(f"{entry.name}: {fault}") from fault
