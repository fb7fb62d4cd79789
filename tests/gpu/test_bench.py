"""`python -m bench.gpu` keeps to its time and prints its table, so far as no GPU can show."""

import importlib
import os
import sys
import time

import pytest
from support import TESTS


@pytest.fixture
def bench(fake, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent)
    return importlib.import_module("bench.gpu.__main__")


def test_timings_come_first_and_every_step_ends_within_8_minutes(bench):
    assert list(bench.steps()) == list(bench.ENDS) and list(bench.ENDS)[:2] == ["GPU", "timings"]
    assert max(bench.ENDS.values()) < 8 * 60


def test_a_step_that_hangs_is_killed(bench):
    hang = {"hang": (sys.executable, "-c", "import time; time.sleep(600)")}
    assert bench.run(hang, time.monotonic() + 0.1)["hang"].startswith("KILLED")


def test_no_test_starts_after_the_deadline(bench, monkeypatch, tmp_path, capfd):
    (tmp_path / "test_late.py").write_text("def test_late():\n    assert False")
    monkeypatch.setattr(bench, "NOTICE_SECONDS", 600)
    outcomes = bench.run({"late": (*bench._PYTEST, str(tmp_path))}, time.monotonic() + 600)
    assert outcomes == {"late": "passed as far as its time allowed"}
    assert "no time for the last 1 tests" in capfd.readouterr().out


def test_the_table_of_timings(bench, monkeypatch, capfd):
    for module in "torch", "pytest_benchmark":
        pytest.importorskip(module)
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "gpu"), os.pathsep)
    command = *bench.steps()["timings"]["timings"], "-pbench_on_fakes", "-kcopy or host or rgb5"
    outcomes = bench.run({"timings": command}, time.monotonic() + 600)
    output = capfd.readouterr().out
    assert outcomes == {"timings": "passed"}, output
    header, _, row = (line.split(" | ") for line in output.splitlines() if line.startswith("|"))
    assert row[0] == "| rgb5" and len(row) == len(header) and "cuDNN TF32, us" in header
    assert all(float(cell) >= 0 for cell in row[1:-1]) and "- filter: " in output
