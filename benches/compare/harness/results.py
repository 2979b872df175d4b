"""Samples, and the goals that they are judged by."""

import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

_RELATIONS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class Goal:
    """A bound on the subject's own figure, or on its ratio to `versus`."""

    relation: Literal["≥", "≤", ">", "<"]
    bound: float
    versus: str | None = None


@dataclass
class Measure:
    """One quantity, sampled once a round for each contender."""

    title: str
    unit: str
    must: Sequence[Goal] = ()
    aim: Sequence[Goal] = ()
    subject: str = "pullthru"
    samples: dict[str, list[float]] = field(default_factory=dict)

    def add(self, contender: str, value: float) -> None:
        self.samples.setdefault(contender, []).append(value)

    def ratios(self, versus: str) -> list[float]:
        """Round by round, which cancels the machine's slow changes of speed."""
        pairs = zip(self.samples[self.subject], self.samples[versus], strict=True)
        return [ours / theirs for ours, theirs in pairs]

    def holds(self, goal: Goal) -> bool | None:
        """None if the contender to compare with did not run."""
        if goal.versus is None:
            values = self.samples[self.subject]
        elif goal.versus in self.samples:
            values = self.ratios(goal.versus)
        else:
            return None
        return bool(_RELATIONS[goal.relation](statistics.median(values), goal.bound))
