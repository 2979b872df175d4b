"""A pytest plugin: daemons' logs beside each failure, no skipping, and a last line to parse."""

import pytest

from harness.process import daemons

LOG_LINES = 60

_log_starts = {}
_passed = set()
_failed = set()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    _log_starts.update({daemon: len(daemon.log()) for daemon in daemons})


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = "end-to-end tests may not be skipped"
    if report.failed:
        _failed.add(report.nodeid)
        report.sections.extend(_logs_of_this_test())
    elif report.when == "call":
        _passed.add(report.nodeid)


def pytest_collectreport(report):
    if report.failed:
        _failed.add(report.nodeid)


def pytest_unconfigure():
    print(f"{len(_passed - _failed)} passed, {len(_failed)} failed")


def _logs_of_this_test():
    for daemon in daemons:
        if lines := daemon.log()[_log_starts.get(daemon, 0) :].splitlines():
            yield f"Log of {daemon.name}", "\n".join(lines[-LOG_LINES:])
