"""Signals, volumes, stacks, borders for each side and missing cells give the CPU's bits."""

import numpy as np
import pytest
from calls import ranked_calls
from hypothesis import given, settings
from structures import bell
from support import assert_same, noise

import fastequi as fe


@settings(max_examples=settings.default.max_examples // 3)
@given(ranked_calls(dtypes=("f4", "f4", "c8"), values=noise))
def test_any_call(call):
    assert_same(call.run(device="cuda"), call.run())


@pytest.mark.parametrize(
    ("rank", "x", "weight"),
    [(1, (2, 2, 20), (3, 2, 3)), (2, (2, 7, 9), None), (3, (2, 1, 3, 4, 5), (2, 2, 2))],
    ids=str,
)
def test_missing_cells(to_device, to_host, rng, rank, x, weight):
    x = np.where(rng.random(x) < 0.5, np.nan, noise(rng, x))
    weight = rng.random(weight) if weight else np.outer(bell(5), bell(5))
    options = {"padding": 2, "nan_policy": "omit", "activation": "relu"}
    convolve, layer = (
        getattr(fe, f"conv{rank}d"),
        getattr(fe, f"Conv{rank}d")(weight, 0.5, **options),
    )
    expected = convolve(x, weight, 0.5, **options)
    assert_same(to_host(convolve(to_device(x), to_device(weight), 0.5, **options)), expected)
    assert_same(to_host(layer(to_device(x))), expected)


@settings(max_examples=settings.default.max_examples // 6)
@given(ranked_calls(values=noise))
def test_any_gradient(call):
    rng = np.random.default_rng(0)
    y = noise(rng, call.run().shape)
    assert_same(call.transposed(y, device="cuda"), call.transposed(y))
    on_gpu, on_cpu = call.weight_gradient(y, device="cuda"), call.weight_gradient(y)
    np.testing.assert_allclose(on_gpu, on_cpu, 1e-4, 1e-3)


def test_a_transposed_volume_with_its_weight_on_the_gpu(to_device, to_host, rng):
    y, weight = noise(rng, (2, 2, 3, 2, 3)), noise(rng, (2, 3, 3, 2, 2))
    options = {"stride": (2, 1, 1), "padding_mode": "reflect"}
    on_gpu = fe.conv_transpose3d(to_device(y), to_device(weight), **options)
    assert_same(to_host(on_gpu), fe.conv_transpose3d(y, weight, **options))
