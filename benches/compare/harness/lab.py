"""What one row works with: a directory, content, ports and two cores."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from .content import Content
from .tls import Identity

T = TypeVar("T")

# Below the ephemeral range, and never reused, so a listener always binds.
_PORTS = itertools.count(10_000)


@dataclass(frozen=True)
class Settings:
    binary: Path
    server_core: int
    load_core: int
    seconds: float
    alone: bool
    profiles: Path | None


class Lab:
    def __init__(
        self, directory: Path, identity: Identity, settings: Settings, rounds: int
    ) -> None:
        self.directory = directory
        self.identity = identity
        self.settings = settings
        self.rounds = rounds
        self.content = Content(directory / "content")

    def port(self) -> int:
        return next(_PORTS)

    def alternate(self, contenders: Sequence[T]) -> Iterator[T]:
        """Each contender once a round, rotated so that none always goes first."""
        os.sync()  # Or the set-up's writes would land during a measurement.
        for number in range(self.rounds):
            first = number % len(contenders)
            yield from contenders[first:]
            yield from contenders[:first]
