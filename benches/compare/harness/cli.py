"""Check the machine, enter the namespaces, run the rows, print the report."""

import http.client
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from . import machine, report, sandbox, tls
from .fault import Fault
from .lab import Lab, Settings
from .options import Options, parse
from .results import Measure
from .rows import ROWS

_DEFAULT_BINARY = Path(__file__).resolve().parents[3] / "target/release/pullthru"
# Each with its Debian package.
_TOOLS = {
    "nginx": "nginx-light",
    "docker-registry": "docker-registry",
    "h2load": "nghttp2-client",
    "wrk": "wrk",
    "curl": "curl",
    "openssl": "openssl",
    "ip": "iproute2",
    "unshare": "util-linux",
}
_ROW_ERRORS = (Fault, OSError, http.client.HTTPException, subprocess.SubprocessError)


def main() -> int:
    options = parse()
    binary = Path(os.environ.get("PULLTHRU_BIN") or _DEFAULT_BINARY).resolve()
    try:
        if scratch := sandbox.scratch():
            return _benchmark(options, binary, scratch)
        os.environ["PATH"] += ":/usr/sbin:/sbin"  # Where Debian keeps nginx.
        _check_machine(options, binary)
        return sandbox.rerun(binary)
    except Fault as fault:
        print(fault, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _check_machine(options: Options, binary: Path) -> None:
    if not shutil.which(binary):
        raise Fault(f"no {binary}: run `cargo build --release` or set PULLTHRU_BIN")
    tools = _TOOLS | ({"perf": "linux-perf"} if options.perf else {})
    if missing := [package for tool, package in tools.items() if not shutil.which(tool)]:
        raise Fault(f"install these first (Debian's names): {' '.join(missing)}")
    if len(os.sched_getaffinity(0)) < 2:
        raise Fault("two cores are needed: one for the server, one for the load")


def _benchmark(options: Options, binary: Path, scratch: Path) -> int:
    sandbox.prepare()
    cores = sorted(os.sched_getaffinity(0))
    settings = Settings(
        binary=binary,
        server_core=cores[-1],
        load_core=cores[0],
        seconds=options.seconds,
        alone=options.alone,
        profiles=options.perf,
    )
    os.sched_setaffinity(0, {settings.load_core})
    if options.perf:
        options.perf.mkdir(parents=True, exist_ok=True)
    identity = tls.issue(scratch)

    results: dict[str, list[Measure]] = {}
    rounds = {name: options.rounds or ROWS[name].rounds for name in options.rows}
    for name in options.rows:
        began = time.monotonic()
        lab = Lab(scratch / name, identity, settings, rounds[name])
        try:
            results[name] = ROWS[name].run(lab)
            print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
        except _ROW_ERRORS as error:
            print(f"{name}: {type(error).__name__}: {error}", file=sys.stderr)
        shutil.rmtree(lab.directory)

    print(report.render(results), machine.describe(settings, scratch), sep="\n\n")
    counts = ", ".join(f"{name} {count}" for name, count in rounds.items())
    print(f"- Rounds: {counts}; timed samples of {options.seconds:g} s")
    if failed := [name for name in options.rows if name not in results]:
        print(f"- **Failed to run: {', '.join(failed)}**")
    return 1 if failed else 0
