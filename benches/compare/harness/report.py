"""The results as Markdown."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from .results import Goal, Measure

_COLUMNS = (
    "Row",
    "Measure",
    "Contender",
    "Median (range)",
    "Ratio (range)",
    "Must reach",
    "Aim",
)
_LEGEND = (
    "A ratio is the measure's first contender divided by that line's, round by round. "
    "Goals are judged by the median."
)


def render(results: Mapping[str, Sequence[Measure]]) -> str:
    lines: list[Sequence[str]] = [_COLUMNS, ["---"] * len(_COLUMNS)]
    for row, measures in results.items():
        for measure in measures:
            lines += _lines(row, measure)
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    everything = [measure for measures in results.values() for measure in measures]
    must = [each.holds(goal) for each in everything for goal in each.must]
    aims = [each.holds(goal) for each in everything for goal in each.aim]
    return f"{table}\n\n{_LEGEND}\nMust reach: {_tally(must)}. Aims: {_tally(aims)}."


def _lines(row: str, measure: Measure) -> Iterator[list[str]]:
    others = [name for name in measure.samples if name != measure.subject]
    for versus in (None, *others):
        contender = versus or measure.subject
        yield [
            "" if versus else f"`{row}`",
            "" if versus else f"{measure.title}, {measure.unit}",
            contender,
            _spread(measure.samples[contender]),
            _spread(measure.ratios(versus), "×") if versus else "",
            _verdict(measure, measure.must, versus),
            _verdict(measure, measure.aim, versus),
        ]


def _verdict(measure: Measure, goals: Sequence[Goal], versus: str | None) -> str:
    return "; ".join(
        f"{goal.relation} {goal.bound:g}{'×' if versus else ''}: "
        + ("yes" if measure.holds(goal) else "**no**")
        for goal in goals
        if goal.versus == versus
    )


def _tally(verdicts: Sequence[bool | None]) -> str:
    held, unjudged = verdicts.count(True), verdicts.count(None)
    rest = f", {unjudged} not judged" if unjudged else ""
    return f"{held} of {len(verdicts)} hold{rest}"


def _spread(values: Sequence[float], suffix: str = "") -> str:
    median = _number(statistics.median(values)) + suffix
    if len(values) == 1:
        return median
    return f"{median} ({_number(min(values))}–{_number(max(values))})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
