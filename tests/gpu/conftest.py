"""Every test here has a GPU: an emulated one, or the real one if FASTEQUI_TEST_GPU=1.

`fake` is the stand-in driver, and skips a test on real hardware. `to_device` and `to_host` move
arrays in either case.
"""

import gc
import os
import sys

import numpy as np
import pytest
from fake_driver import FakeDriver
from fake_libraries import FAKES, FakeArray, fake_numba, real_library

from fastequi.api.calls import PLANS
from fastequi.cuda import driver
from fastequi.interop.arrays import as_array

ON_HARDWARE = os.environ.get("FASTEQUI_TEST_GPU") == "1"
_KEPT_CACHES = "fastequi.kernels", "fastequi.cpu.engine.threads"
collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # the emulator uses ucontext


def _forget_gpus():
    """Empty every cache of the package that could hold a plan for another driver."""
    PLANS.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("fastequi.") and not name.startswith(_KEPT_CACHES):
            for value in list(vars(module).values()):
                if hasattr(value, "cache_clear"):
                    value.cache_clear()


@pytest.fixture(scope="module", autouse=True)
def _driver():
    if ON_HARDWARE:
        yield None
        return
    with pytest.MonkeyPatch.context() as patch:
        fake = FakeDriver()
        patch.setattr(driver, "_bindings", lambda: fake)
        patch.setattr(driver, "_machine_code", fake.machine_code)
        fake_numba(patch, fake)
        _forget_gpus()
        yield fake
        _forget_gpus()
        gc.collect()  # layers give their weights back while the stand-in is there
    _forget_gpus()


@pytest.fixture
def fake(_driver):
    if ON_HARDWARE:
        pytest.skip("needs the emulated GPU")
    _driver.calls.clear()
    _driver.kernels.clear()
    yield _driver
    _driver.observer = None


@pytest.fixture
def fresh(fake):
    """`fake`, in a process that has not met a GPU yet."""
    _forget_gpus()
    yield fake
    _forget_gpus()


@pytest.fixture
def library(request, _driver, monkeypatch):
    if _driver is None:
        return real_library(request.param)
    if request.param in ("torch", "jax"):
        pytest.importorskip(request.param)
    return FAKES[request.param](monkeypatch, _driver)


@pytest.fixture(scope="module")
def to_device(_driver):
    """A Numba device array with the values of a NumPy array, in C order."""
    if ON_HARDWARE:
        from numba import cuda

        return lambda array: cuda.to_device(np.ascontiguousarray(array))
    return lambda array: FakeArray.of(_driver, array)


@pytest.fixture(scope="module")
def to_host():
    return lambda array: as_array("array", array)
