"""A pytest plugin that puts fastequi's filters into `scipy.ndimage`, and saves the outcomes."""

import functools
import json
from pathlib import Path

import scipy.ndimage

from fastequi import ndimage

_called, _failures, _passed = set(), {}, []


def _replace(name):
    theirs, ours = getattr(scipy.ndimage, name), getattr(ndimage, name)

    @functools.wraps(theirs)
    def function(*arguments, **keywords):
        _called.add(name)
        return ours(*arguments, **keywords)

    # SciPy's tests look each function up in its table of the array libraries that it supports.
    table = getattr(scipy._lib._array_api, "xp_capabilities_table", {})
    if theirs in table:
        table[function] = table[theirs]
    setattr(scipy.ndimage, name, function)


for _name in ndimage.__all__:
    _replace(_name)


def pytest_runtest_logreport(report):
    name = report.nodeid.rpartition("::")[2]
    if report.failed:
        _failures[name] = report.longreprtext[-500:]
    elif report.passed and report.when == "call":
        _passed.append(name)


def pytest_sessionfinish():
    outcomes = {"called": list(_called), "failures": _failures, "passed": len(_passed)}
    Path("outcomes.json").write_text(json.dumps(outcomes))
