"""The throwaway file system that `run` sets up."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

# The harness rewrites /etc and the routing rules, which must never happen to a real machine.
if "E2E_SCRATCH" not in os.environ:
    raise SystemExit("start these tests with tests/e2e/run, which isolates them")

REPOSITORY = Path(__file__).parents[3]


def new_directory(name):
    directory = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=os.environ["E2E_SCRATCH"]))
    directory.chmod(0o755)
    return directory


def write(path, text):
    """Replaces the file itself: a symbolic link in /etc may lead out of the overlay."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text)
    return path


@contextmanager
def empty_directory(path):
    """Hides what is there, so that neither the host nor an earlier test configures an engine."""
    Path(path).mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
