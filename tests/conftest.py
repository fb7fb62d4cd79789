"""Settings for every test. `--hypothesis-profile=thorough` searches longer, from a fresh seed."""

import contextlib

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import fastequi
from fastequi.cpu.conv import algorithms
from fastequi.program.schedule import Declined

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


class _Refusal(Exception):
    """The algorithm does not take the problem. The dispatcher would catch `Declined`."""


@pytest.fixture
def each_algorithm(monkeypatch):
    """Gives the name and a layer of each algorithm that takes a problem."""
    every = list(algorithms.ALGORITHMS)

    def layers(x, weight, bias=None, rank=2, **options):
        found = []
        for algorithm in every:

            def only(*arguments, algorithm=algorithm):
                with contextlib.suppress(Declined):
                    if (proposal := algorithm(*arguments)).cycles < np.inf:
                        return proposal
                raise _Refusal

            monkeypatch.setattr(algorithms, "ALGORITHMS", [only])
            with contextlib.suppress(_Refusal):
                layer = getattr(fastequi, f"Conv{rank}d")(weight, bias, **options)
                layer.plan(x.shape, x.dtype)
                found.append(algorithm)
                yield getattr(algorithm, "__name__", algorithm), layer
        assert found

    return layers
