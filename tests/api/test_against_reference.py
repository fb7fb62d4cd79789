"""Every argument against the naive sum, on whole numbers so that the results are equal."""

import numpy as np
import pytest
from calls import calls
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ACTIVATIONS, MODES, VIEWS, assert_same, noise, whole_numbers

from fastequi import conv2d, reference


@settings(max_examples=5 * settings().max_examples)
@given(calls())
def test_any_geometry(call):
    assert_same(call.run(), call.expected())


@given(calls(dtypes=("float64", "complex64", "uint8", "float16")))
def test_other_types(call):
    assert_same(call.run(), call.expected())


@given(calls(), st.sampled_from((2, 3)))
def test_fewer_axes(call, rank):
    call.x = call.x[0]
    if rank == 2 and call.x.shape[-1 if call.options["layout"] == "NHWC" else 0] == 1:
        call.x = call.x[..., 0] if call.options["layout"] == "NHWC" else call.x[0]
    assert_same(call.run(), call.expected())


@given(calls(), st.sampled_from(ACTIVATIONS))
def test_activations(call, activation):
    actual, expected = call.run(activation=activation), call.expected(activation=activation)
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-30, strict=True)


@settings(max_examples=3 * settings().max_examples)
@given(calls(), *[st.sampled_from(sorted(VIEWS))] * 2)
def test_any_view_of_the_inputs(call, view, weight_view):
    expected = call.expected()
    call.x, call.weight = VIEWS[view](call.x), VIEWS[weight_view](call.weight)
    if np.ndim(call.bias):
        call.bias = VIEWS[weight_view](call.bias)
    before = [np.copy(array) for array in call.arrays]
    assert_same(call.run(), expected)
    assert_same(call.layer()(call.x), expected)
    for array, original in zip(call.arrays, before, strict=True):
        assert np.array_equal(array, original)


@settings(max_examples=3 * settings().max_examples)
@given(calls(), st.sampled_from(sorted(VIEWS.keys() - {"read-only"})), st.booleans())
def test_any_view_as_out(call, view, relu):
    call.options["activation"] = "relu" if relu else None
    expected = call.expected()
    out = VIEWS[view](np.full_like(expected, np.nan))
    assert call.run(out=out) is out
    assert np.array_equal(out, expected)


@given(calls())
def test_out_inside_a_larger_array_leaves_the_rest_alone(call):
    expected = call.expected()
    canvas = np.pad(np.zeros_like(expected), 1, constant_values=7)
    call.run(out=canvas[1:-1, 1:-1, 1:-1, 1:-1])
    assert_same(canvas, np.pad(expected, 1, constant_values=7))


@given(calls(), st.integers(0, 40))
def test_out_may_overlap_x(call, offset):
    expected = call.expected()
    for run in (call.run, lambda out: call.layer()(call.x, out)):
        memory, x = np.zeros(call.x.size + expected.size + 40, np.float32), call.x.copy()
        call.x = memory[20:][: x.size].reshape(x.shape)
        call.x[...] = x
        assert_same(run(out=memory[offset:][: expected.size].reshape(expected.shape)), expected)
        call.x = x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kernel", [(9, 9), (24, 23), (1, 600), (70, 8), (130, 4)])
def test_large_and_long_kernels(rng, kernel, mode):
    x, weight = whole_numbers(rng, (2, 37, 45)), whole_numbers(rng, (2, 1, *kernel))
    options = {"padding": "same", "padding_mode": mode, "groups": 2}
    assert_same(conv2d(x, weight, **options), reference.conv2d(x, weight, **options))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [
        ((1, 1, 700, 900), (1, 1, 3, 3)),
        ((1, 1, 2, 200_000), (1, 1, 1, 3)),
        ((1, 1, 200_000, 2), (1, 1, 3, 1)),
        ((5000, 2, 4, 4), (3, 2, 3, 3)),
        ((1, 3000, 5, 5), (20, 3000, 1, 1)),
        ((1, 2, 5, 5), (3000, 2, 3, 3)),
        ((1, 3000, 9, 9), (3, 3)),
        ((2, 24, 90, 110), (40, 24, 3, 3)),
    ],
)
def test_inputs_of_many_blocks(rng, x_shape, weight_shape, layout):
    x, weight = whole_numbers(rng, x_shape), whole_numbers(rng, weight_shape)
    x = np.ascontiguousarray(np.moveaxis(x, 1, -1)) if layout == "NHWC" else x
    options = {"padding_mode": "circular", "layout": layout}
    assert_same(conv2d(x, weight, **options), reference.conv2d(x, weight, **options))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 10**9},
        {"stride": 1000, "padding": 1000},
        {"dilation": (1, 1000), "padding": "same"},
        {"dilation": (300, 7), "stride": (299, 8), "padding": "full"},
    ],
    ids=str,
)
def test_extreme_strides_and_dilations(rng, options, mode):
    x, weight = whole_numbers(rng, (2, 7, 9)), whole_numbers(rng, (9, 2, 3, 3))
    options = options | {"padding_mode": mode}
    assert_same(conv2d(x, weight, **options), reference.conv2d(x, weight, **options))


def test_the_reference_is_the_formula(rng):
    x, weight, bias = (noise(rng, shape, float) for shape in ((2, 4, 7, 8), (6, 2, 2, 3), (6,)))
    y = reference.conv2d(x, weight, bias, (2, 1), 1, (1, 2), 2, padding_mode="circular")
    assert y.shape == (2, 6, 4, 6)
    for n, o, i, j in np.ndindex(y.shape):
        terms = (
            weight[o, c, u, v] * x[n, o // 3 * 2 + c, (2 * i + u - 1) % 7, (j + 2 * v - 1) % 8]
            for c, u, v in np.ndindex(weight.shape[1:])
        )
        assert y[n, o, i, j] == pytest.approx(bias[o] + sum(terms), abs=1e-13)
