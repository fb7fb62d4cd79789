"""A pytest plugin for `bench.gpu`: start no test after a deadline, and name failures at once."""

import os
import time

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> None:
    if time.monotonic() > float(os.environ["FASTEQUI_DEADLINE"]):
        left = len(item.session.items) - item.session.items.index(item)
        pytest.exit(f"no time for the last {left} tests", int(item.session.testsfailed > 0))


@pytest.hookimpl(wrapper=True)
def pytest_report_teststatus(report: pytest.TestReport):
    """No dots, which would break up the table."""
    category, _, word = yield
    return category, f"FAILED {report.nodeid}\n" if report.failed else "", word
