"""`exact=False`: each algorithm keeps the error bound, and NaN and infinity in their windows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MODES, assert_same, in_layout, noise

from fastequi import Conv2d, conv2d, conv2d_weight_grad, conv_transpose2d, reference

BOUNDS = {4: 3e-5, 8: 1e-12}


def error(y, x, weight, bias=None, **options):
    """The largest error over the result's RMS."""
    wide = np.result_type(y.dtype, np.float64)
    expected = reference.conv2d(x, weight, bias, dtype=wide, **options)
    return abs(y - expected).max() / np.sqrt(np.mean(abs(expected) ** 2))


def algorithm(layer, x):
    return str(layer.plan(x.shape, x.dtype)).splitlines()[2]


def gaussian(size):
    bell = np.exp(-0.5 * np.linspace(-3, 3, size) ** 2)
    return np.outer(bell, bell)


@pytest.mark.parametrize(
    ("dtype", "x_shape", "weight_shape", "stride", "dilation", "expected"),
    [
        ("f4", (1, 64, 56, 56), (64, 64, 3, 3), 1, 1, "Winograd F(4x4, 3x3)"),
        ("f4", (2, 512, 12, 12), (64, 512, 3, 3), 1, 1, "Winograd F(3x3, 3x3)"),
        ("f4", (1, 64, 60, 60), (16, 64, 5, 5), 1, 1, "Winograd F(3x3, 5x5)"),
        ("f4", (1, 20, 40, 40), (16, 20, 3, 3), 1, 3, "Winograd F(3x3, 3x3)"),
        ("f4", (1, 3, 70, 70), (16, 3, 7, 7), 2, 1, "Winograd F(3x3, 4x4)"),
        ("f4", (1, 5, 40, 40), (16, 5, 9, 1), 1, 1, "Winograd F(4x1, 3x1)"),
        ("f8", (1, 32, 40, 40), (16, 32, 3, 3), 1, 1, "Winograd F(6x6, 3x3)"),
        ("c8", (1, 8, 30, 30), (8, 8, 3, 3), 1, 1, "Winograd F(4x4, 3x3)"),
        ("f4", (1, 1, 300, 400), (1, 1, 17, 17), 1, 1, "FFT"),
        ("f4", (2, 3, 70, 90), (2, 3, 17, 25), 2, 1, "FFT"),
        ("f4", (1, 1, 3, 2000), (1, 1, 1, 301), 1, 1, "FFT"),
        ("f8", (1, 1, 90, 200), (1, 1, 17, 17), 1, 1, "FFT"),
        ("c8", (1, 1, 90, 100), (1, 1, 17, 17), 1, 1, "FFT"),
    ],
    ids=str,
)
def test_error_bound(each_algorithm, rng, dtype, x_shape, weight_shape, stride, dilation, expected):
    x, weight = noise(rng, x_shape, dtype), noise(rng, weight_shape, dtype)
    options = {"stride": stride, "dilation": dilation, "padding": "same"}
    wanted = reference.conv2d(x, weight, dtype=np.result_type(dtype, "f8"), **options)
    bound, used = BOUNDS[x.real.itemsize] * np.sqrt(np.mean(abs(wanted) ** 2)), ""
    for _, layer in each_algorithm(x, weight, exact=False, **options):
        used += algorithm(layer, x)
        assert abs(layer(x) - wanted).max() <= bound, algorithm(layer, x)
    assert expected in used


_KINDS = {
    "Winograd": lambda rng, groups: noise(rng, (16 * groups, 3, 3, 3)),
    "FFT": lambda rng, groups: noise(rng, (2 * groups, 2, 17, 17)),
    "separable": lambda rng, groups: noise(rng, (groups, 1, 9, 2)) @ noise(rng, (groups, 1, 2, 6)),
}


@pytest.mark.parametrize("kind", _KINDS)
@given(data=st.data())
def test_any_shape_mode_and_layout(each_algorithm, kind, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    rng, groups, layout = np.random.default_rng(0), draw(1, 2), draw("NCHW", "NHWC")
    weight, modes = _KINDS[kind](rng, groups), (draw(*MODES), draw(*MODES))
    size = data.draw(st.tuples(st.integers(1, 70), st.integers(1, 70)))
    x = in_layout(noise(rng, (draw(1, 3), groups * weight.shape[1], *size)), layout)
    bias = noise(rng, weight.shape[:1])
    options = {
        "stride": 1 if kind == "separable" else draw(1, 1, (1, 2)),
        "dilation": draw(1, 1, 2, 5) if kind == "Winograd" else 1,
        "padding": draw("same", "full", ((20, 0), (1, 30))),
        "padding_mode": modes,
        "fill": 2 * ("constant" in modes),
        "activation": draw(None, "relu"),
        "groups": groups,
        "layout": layout,
        "flip": draw(False, True),
    }
    expected, used = reference.conv2d(x, weight, bias, **options), ""
    for _, layer in each_algorithm(x, weight, bias, exact=False, **options):
        used += algorithm(layer, x)
        np.testing.assert_allclose(layer(x), expected, 0, 6e-5 * np.sqrt(weight[0].size))
    assert kind in used


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("kind", _KINDS)
def test_nan_and_infinity_stay_in_their_windows(each_algorithm, rng, kind, value):
    weight = _KINDS[kind](rng, 1)
    weight[..., 0, :] = 0
    x = noise(rng, (2, weight.shape[1], 70, 90))
    x[0, 0, 0, 0] = x[0, -1, 30, 41] = x[1, 0, 69, 50:60] = value
    expected = reference.conv2d(x, weight, padding_mode="circular")
    finite = np.isfinite(expected)
    for _, layer in each_algorithm(x, weight, padding_mode="circular", exact=False):
        y = layer(x)
        assert_same(np.isfinite(y), finite)
        np.testing.assert_allclose(y[finite], expected[finite], 0, 1e-3)


@pytest.mark.parametrize("kind", ["Winograd", "FFT"])
def test_values_that_overflow_a_transform_are_summed_directly(each_algorithm, rng, kind):
    weight = _KINDS[kind](rng, 1) * 1e-6
    x = np.full((weight.shape[1], 40, 40), 3e38, np.float32)
    for _, layer in each_algorithm(x, weight, exact=False):
        assert error(layer(x), x, weight) < 3e-5


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("weight", "rank"),
    [(gaussian(9), 1), (np.ones((9, 9), int), 1), (gaussian(9) - 0.3, 2), (np.tri(9), None)],
)
def test_rank_is_found(each_algorithm, rng, dtype, weight, rank):
    x, used = noise(rng, (50, 70), dtype), ""
    for _, layer in each_algorithm(x, weight, exact=False):
        used += algorithm(layer, x)
        assert error(layer(x), x, weight) < BOUNDS[x.itemsize]
    assert ("passes" in used) == bool(rank) and ("rank 2" in used) == (rank == 2)


def test_conv2d_sees_a_kernel_stop_being_separable(rng):
    x, weight = noise(rng, (300, 300)), gaussian(9)
    for _ in range(2):
        assert error(conv2d(x, weight, exact=False), x, weight) < 3e-5
        weight += noise(rng, weight.shape)


def test_only_inexact_layers_round_by_position(rng):
    x, weight = noise(rng, (1, 64, 56, 56)), noise(rng, (64, 64, 3, 3))
    assert "Winograd" in algorithm(Conv2d(weight, exact=False), x)
    assert "Winograd" not in algorithm(Conv2d(weight), x)


def _assert_outside_windows_unharmed(y, expected, touched):
    assert touched.any() and not touched.all()
    bound = 20 * BOUNDS[y.itemsize]
    np.testing.assert_allclose(y[~touched], expected[~touched], 0, bound)
    np.testing.assert_allclose(y[touched], expected[touched], 0, bound * abs(expected).max())


HUGE = [("f4", 9.97e36), ("f4", -1.1e30), ("f8", 1.1e30), ("f8", -1e300)]


@pytest.mark.parametrize(("dtype", "value"), HUGE)
@pytest.mark.parametrize("kind", _KINDS)
def test_huge_values_stay_in_their_windows(each_algorithm, rng, kind, dtype, value):
    weight, used = _KINDS[kind](rng, 1) / 10, ""
    if kind == "separable":  # in float64 too
        weight = gaussian(9)[None, None] - 0.3
    x = noise(rng, (2, weight.shape[1], 70, 90), dtype)
    x[0, 0, 0, 0] = x[0, -1, 30, 41] = x[1, 0, 69, 50:53] = value
    for options in (
        {"padding_mode": "circular"},
        {"padding_mode": "constant", "fill": value, "stride": (1, 2)},
    ):
        expected = reference.conv2d(x, weight, **options)
        marks = options | {"fill": int("fill" in options)}
        touched = reference.conv2d(x == value, np.ones(weight.shape), **marks) > 0
        for _, layer in each_algorithm(x, weight, exact=False, **options):
            used += algorithm(layer, x)
            _assert_outside_windows_unharmed(layer(x), expected, touched)
    assert kind in used


@pytest.mark.parametrize(("dtype", "value"), HUGE)
@pytest.mark.parametrize(
    ("weight_shape", "stride"), [((32, 32, 3, 3), 1), ((32, 32, 6, 6), 2), ((1, 1, 31, 31), 1)]
)
def test_huge_values_stay_in_their_windows_in_a_transpose(rng, weight_shape, stride, dtype, value):
    weight, y = noise(rng, weight_shape) / 20, noise(rng, (1, weight_shape[0], 90, 90), dtype)
    y[0, -1, 5, 41] = value
    options = {"stride": stride, "padding_mode": "reflect"}
    expected = conv_transpose2d(y, weight, **options)
    touched = conv_transpose2d(y == value, np.ones(weight_shape), **options) > 0
    for result in (
        conv_transpose2d(y, weight, exact=False, **options),
        Conv2d(weight, exact=False, **options).adjoint(y),
    ):
        _assert_outside_windows_unharmed(result, expected, touched)


@pytest.mark.parametrize(("dtype", "value"), HUGE)
def test_a_huge_value_reaches_only_the_weights_that_meet_it(rng, dtype, value):
    x, grad = noise(rng, (230, 230), dtype), noise(rng, (200, 200), dtype) / 200
    x[3, 5] = value
    result = conv2d_weight_grad(x, (31, 31), grad, exact=False)
    touched = reference.conv2d(x == value, np.ones(grad.shape)) > 0
    _assert_outside_windows_unharmed(result, reference.conv2d(x, grad), touched)
