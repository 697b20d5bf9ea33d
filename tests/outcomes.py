"""A plugin that logs each test's outcome as it comes, and leaves out the tests that the log already has."""

import faulthandler
import json
import sys
from pathlib import Path

import pytest

_LONGEST_TEST = 400


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, help="the log, with a line of JSON for each test")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Log(config.getoption("--outcomes")))


def pytest_collection_modifyitems(config, items):
    """The quick tests come first."""
    done = {json.loads(line)["test"] for line in config.getoption("--outcomes").read_text("utf-8").splitlines()}
    items[:] = sorted((x for x in items if x.nodeid not in done), key=lambda x: bool(x.get_closest_marker("slow")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """A test that hangs ends its worker, and so fails."""
    faulthandler.dump_traceback_later(_LONGEST_TEST, exit=True, file=sys.__stderr__)
    return (yield)


class _Log:
    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            entry = {"test": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
            with self.path.open("a", encoding="utf-8") as file:
                print(json.dumps(entry | {"report": report.longreprtext[-6000:]}), file=file)
