"""The installed SciPy's tests of its filters, run with fastequi's functions in their place."""

import json
import os
import re
import subprocess
import sys

import pytest
from support import TESTS

pytest.importorskip("scipy.ndimage.tests", reason="SciPy is missing, or came without its tests")

_ROUNDING = "an integer result is rounded once, where SciPy truncates after every pass"
_SATURATION = "an integer result saturates, where SciPy wraps after every pass"
# By a pattern for the whole of a test's name. Each is a difference that docs/ndimage.md states.
EXPECTED_FAILURES = {
    r"test_(prewitt|sobel)0[123]\[numpy-uint\d+\]": _SATURATION,
    r"test_gaussian_(laplace|gradient_magnitude)0[12]\[numpy-int32\]": _ROUNDING,
    r"test_generic_laplace01\[numpy-u?int\d+\]": _ROUNDING,
    r"test_uniform_filter1d_roundoff_errors.*": _ROUNDING,
    r"test_multiple_modes_sequentially.*": "sums have conv2d's order, so the last place may differ",
    r"test_gaussian_filter_float16.*": "float16 works",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """In a process of their own, since they bring SciPy's settings for pytest and Hypothesis."""
    folder = tmp_path_factory.mktemp("scipy")
    paths = [TESTS / "ndimage", TESTS.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    command = "-m pytest -q --tb=no -p no:cacheprovider -p in_scipys_place --pyargs"
    done = subprocess.run(
        [sys.executable, *command.split(), "scipy.ndimage.tests.test_filters"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        capture_output=True,
        text=True,
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return json.loads((folder / "outcomes.json").read_text())


def test_only_the_stated_differences_fail(outcomes):
    expected = re.compile("|".join(EXPECTED_FAILURES))
    failures = outcomes["failures"]
    assert {name: why for name, why in failures.items() if not expected.fullmatch(name)} == {}


def test_they_reach_every_function(outcomes):
    from fastequi import ndimage

    assert sorted(outcomes["called"]) == sorted(ndimage.__all__)
    assert outcomes["passed"] > 1000
