"""Whatever is missing: `cuda_available` knows, "cuda" names it, and "auto" takes the CPU."""

import importlib.util

import numpy as np
import pytest
from fake_driver import Status
from support import assert_same, noise, run_python

import fastequi as fe
from fastequi import dispatch
from fastequi.commands import info
from fastequi.cuda import driver
from fastequi.cuda.driver import _machine_code as real_machine_code

rng = np.random.default_rng(0)
X, W = noise(rng, (1, 3, 6, 7)), noise(rng, (3, 3, 3, 3))
needs_the_extra = pytest.mark.skipif(
    not importlib.util.find_spec("cuda"), reason="needs the cuda extra"
)


@pytest.fixture
def slow_cpu(monkeypatch):
    monkeypatch.setattr(dispatch, "CLOCK", 1.0)


def fail(monkeypatch, fake, function, error):
    monkeypatch.setitem(vars(fake), function, lambda *_: (Status[f"CUDA_ERROR_{error}"],))


def check_unusable(reason):
    assert not fe.cuda_available()
    with pytest.raises((RuntimeError, MemoryError), match=reason):
        fe.conv2d(X, W, device="cuda")
    assert_same(fe.conv2d(X, W, device="auto"), fe.conv2d(X, W))
    assert reason in info.facts()["GPU"]


def test_a_usable_gpu(fresh):
    assert fe.cuda_available()
    assert info.facts()["GPU"] == "cuda:0 Emulated, cuda:1 Emulated"


@pytest.mark.parametrize(
    ("function", "error", "reason"),
    [
        ("cuInit", "NO_DEVICE", "no usable GPU"),
        ("cuDevicePrimaryCtxRetain", "OUT_OF_MEMORY", "OUT_OF_MEMORY"),
        ("cuModuleLoadData", "INVALID_IMAGE", "INVALID_IMAGE"),
        ("cuCtxGetCurrent", "NOT_INITIALIZED", "does not survive a fork"),
        ("cuStreamSynchronize", "ILLEGAL_ADDRESS", "ILLEGAL_ADDRESS"),
    ],
)
def test_a_driver_that_fails(fresh, monkeypatch, slow_cpu, function, error, reason):
    fail(monkeypatch, fresh, function, error)
    check_unusable(reason)


@needs_the_extra
def test_a_toolkit_that_does_not_load(fresh, monkeypatch, slow_cpu):
    from fastequi.kernels.cuda import toolchain

    def missing():
        raise Exception("function nvJitLinkVersion is not found")

    monkeypatch.setattr(driver, "_machine_code", real_machine_code)
    monkeypatch.setattr(toolchain, "releases", missing)
    check_unusable("needs NVIDIA's NVVM and nvJitLink")


@needs_the_extra
def test_a_driver_that_is_older_than_the_toolkit(fresh, monkeypatch, slow_cpu):
    monkeypatch.setattr(driver, "_machine_code", real_machine_code)
    monkeypatch.setitem(vars(fresh), "_cuDriverGetVersion", lambda: 11080)
    check_unusable("driver is for CUDA 11")


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("cuMemAlloc", "OUT_OF_MEMORY"),
        ("cuMemAllocFromPoolAsync", "OUT_OF_MEMORY"),
        ("cuCtxPushCurrent", "NOT_INITIALIZED"),
    ],
)
def test_auto_survives_a_gpu_that_fails_after_it_was_chosen(
    fresh, monkeypatch, slow_cpu, function, error
):
    expected, layer = fe.conv2d(X, W), fe.Conv2d(W, device="auto")
    for launches in (True, False):
        fresh.kernels.clear()
        for y in layer(X), fe.conv2d(X, W, device="auto"), fe.Conv2d(W, device="auto")(X):
            assert_same(y, expected)
        assert fresh.kernels or not launches
        fail(monkeypatch, fresh, function, error)


def test_auto_goes_only_where_the_work_repays_the_copies(fake, monkeypatch):
    monkeypatch.setattr(driver.gpu(0), "multiprocessors", 132)
    light = fe.Conv2d(W[0, 0], device="auto").plan((2000, 2000), "f4")
    assert "auto: the work would not repay" in str(light)
    monkeypatch.setattr(fake, "_run", lambda *launch: None, raising=False)
    heavy = fe.Conv2d(np.ones((64, 64, 5, 5)), device="auto").plan((8, 64, 56, 56), "f4")
    assert "cuda:0 (Emulated), auto: an estimated" in str(heavy)


def test_cuda_is_untouched_until_asked_for_and_a_missing_extra_is_named():
    script = """
        import sys, pytest, fastequi as fe
        fe.conv2d([[1.0]], [[1.0]], device="auto")
        assert not {"cuda.bindings", "numba.cuda"} & sys.modules.keys()
        sys.modules["cuda"] = None
        assert not fe.cuda_available()
        with pytest.raises(RuntimeError, match=r"pip install .fastequi.cuda"):
            fe.conv2d([[1.0]], [[1.0]], device="cuda")
    """
    run_python(script)
