"""The checker's own time, around a function that takes next to none."""

import numpy as np
import pytest

import fastequi as fe


@pytest.mark.benchmark(min_rounds=1)
@pytest.mark.parametrize("mode", ["circular", "zeros"])
@pytest.mark.parametrize("side", [32, 512])
def test_check_equivariance(benchmark, side, mode):
    rng = np.random.default_rng(0)
    layer = fe.Conv2d(rng.standard_normal((16, 3, 3, 3), "f4"), padding=1, padding_mode=mode)
    x = rng.standard_normal((1, 3, side, side), "f4")
    layer(fe.translate(x, 1))
    report = benchmark(fe.check_equivariance, layer, x)
    assert report.verdict == ("equivariant" if mode == "circular" else "interior")
