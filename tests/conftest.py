"""Settings for every test. `--hypothesis-profile=thorough` searches longer, from a fresh seed."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import fastequi

# No deadlines, since any example may be the one that compiles a kernel.
settings.register_profile(
    "seeded",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), max_examples=3000, derandomize=False
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _restore_thread_count():
    count = fastequi.get_num_threads()
    yield
    fastequi.set_num_threads(count)
