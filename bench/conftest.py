"""Keep one benchmark from disturbing the next."""

import pytest

from .timing import keep_freed_memory, wait_for_idle_threads

keep_freed_memory()


@pytest.fixture(autouse=True)
def _idle_threads():
    wait_for_idle_threads()
