"""Keep one benchmark from disturbing the next, and record what they ran on."""

import pytest

from .harness.machine import description
from .harness.timing import keep_freed_memory, wait_for_idle_threads

keep_freed_memory()


@pytest.fixture(autouse=True)
def _idle_threads():
    wait_for_idle_threads()


def pytest_benchmark_update_json(output_json):
    output_json["machine_info"]["fastequi"] = description()
