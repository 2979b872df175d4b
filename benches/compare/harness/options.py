"""The command line."""

import argparse
from pathlib import Path

from .rows import ROWS

_DESCRIPTION = """\
Measure pullthru beside nginx and docker-registry, in alternating rounds, in a
network namespace that has only loopback. Prints Markdown. Fails if a reply was
wrong or a row could not run; a missed goal is only reported.

PULLTHRU_BIN names the binary (default: target/release/pullthru). TMPDIR names a
disk with 5 GiB free (default: /var/tmp)."""


class Options(argparse.Namespace):
    rows: list[str]
    rounds: int | None
    seconds: float
    alone: bool
    perf: Path | None


def parse() -> Options:
    parser = argparse.ArgumentParser(
        description=_DESCRIPTION,
        epilog="rows:\n" + "\n".join(_summary(name) for name in ROWS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="row", help="default: all but those on request")
    add("--rounds", type=int, metavar="N", help="default: each row's own, below")
    add(
        "--seconds",
        type=float,
        default=1.0,
        metavar="S",
        help="length of a sample, where the work is not fixed (default: %(default)s)",
    )
    add("--alone", action="store_true", help="leave out nginx and docker-registry")
    add("--perf", type=Path, metavar="DIR", help="`perf record` each pullthru into DIR")
    options = parser.parse_args(namespace=Options())
    for name in options.rows:
        if name not in ROWS:
            parser.error(f"no row {name!r}; choose from {', '.join(ROWS)}")
    if options.rounds is not None and not 1 <= options.rounds <= 100:
        parser.error("--rounds must be from 1 to 100")
    if not 0 < options.seconds <= 60:
        parser.error("--seconds must be above 0 and at most 60")
    usual = [name for name, row in ROWS.items() if not row.on_request]
    options.rows = list(dict.fromkeys(options.rows or usual))
    return options


def _summary(name: str) -> str:
    row = ROWS[name]
    method = (row.run.__doc__ or "").partition("\n")[0]
    return f"  {name:<12} {row.rounds}×  {method}"
