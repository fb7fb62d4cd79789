"""The GPU's kernels give the CPU's bits, for every tile, border and type."""

import pytest
from support import assert_same, noise

import fastequi as fe
from fastequi import dispatch
from fastequi.cuda import gemm, halo

ALGORITHMS = {"gemm": gemm.ImplicitGemm, "halo": halo.HaloTile}


@pytest.fixture(params=ALGORITHMS)
def algorithm(request, monkeypatch):
    """Leaves the dispatcher one kernel to choose."""
    only = ALGORITHMS[request.param]
    monkeypatch.setattr(dispatch, "_on_gpu", lambda problem, gpu: [only(problem, gpu)])
    return request.param


def check(x, weight, bias=None, **options):
    # A layer plans afresh, where conv2d would remember another algorithm's plan.
    on_gpu = fe.Conv2d(weight, bias, device="cuda", **options)(x)
    assert_same(on_gpu, fe.conv2d(x, weight, bias, **options))


def test_first(algorithm, rng):
    check(noise(rng, (2, 17, 9, 11)), noise(rng, (70, 17, 3, 3)), noise(rng, (70,)), padding=1)
    check(noise(rng, (2, 3, 39, 41)), noise(rng, (3, 5)), padding_mode="reflect")
