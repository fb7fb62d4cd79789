"""Values and types, against SciPy's float64 results."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
from ndimage_calls import MODES, SMOOTHING, calls
from numpy.testing import assert_allclose
from support import TESTS, assert_same

from fastequi import ndimage

scipys = pytest.importorskip("scipy.ndimage")
each_function = pytest.mark.parametrize("name", ndimage.__all__)
SHAPES = (37,), (9, 21), (7, 18, 3), (3, 5, 6, 7), (2, 3, 4, 5, 6)


def assert_close(y, expected, tolerance=1e-12):
    assert y.dtype == expected.dtype
    assert_allclose(y, expected, 0, tolerance)


@each_function
@pytest.mark.parametrize("shape", SHAPES, ids=len)
def test_random_calls(name, shape, rng):
    x = rng.standard_normal(shape)
    for call in calls(name, len(shape)):
        assert_close(call(x), getattr(scipys, name)(x, **call.keywords), 1e-11)


@each_function
def test_complex_input(name, rng):
    x = rng.standard_normal((9, 12)) + 1j * rng.standard_normal((9, 12))
    for call in calls(name, 2):
        keywords = call.keywords | {"cval": 1 - 2j}
        assert_close(call(x, **keywords), getattr(scipys, name)(x, **keywords), 1e-11)


@each_function
@pytest.mark.parametrize("shape", SHAPES[1:3], ids=len)
def test_nans_and_infinities_go_where_scipys_do(name, shape, rng):
    x = rng.standard_normal(shape)
    x.flat[rng.choice(x.size, 4)] = [np.nan, np.inf, np.inf, -np.inf]
    for call in calls(name, len(shape)):
        y = call(x)
        with np.errstate(invalid="ignore"):
            expected = getattr(scipys, name)(x, **call.keywords)
        if name.startswith("uniform"):  # SciPy's running sum carries them to the end of the line
            assert_close(y[np.isfinite(expected)], expected[np.isfinite(expected)])
        elif name in ("convolve", "correlate", "laplace"):
            assert_close(y, expected)
        else:
            assert np.array_equal(np.isfinite(y), np.isfinite(expected))


@pytest.mark.parametrize("cval", [0, np.nan, -np.inf])
@pytest.mark.parametrize("output", [None, np.float32, np.int16])
@pytest.mark.parametrize("side", [3, 7, 23])
def test_a_zero_weight_is_outside_the_window(side, output, cval, rng):
    x = rng.integers(-9, 9, (60, 70)).astype(float)
    x[[10, 11, 40, 50], [10, 12, 60, 20]] = [np.inf, -np.inf, np.nan, np.inf]
    weights = rng.integers(-2, 3, (side, side)) * (rng.random((side, side)) < 0.4)
    expected = scipys.correlate(x, weights, mode="constant", cval=cval)
    if output is np.int16:
        expected = np.nan_to_num(expected).clip(-(2**15), 2**15 - 1)
    y = ndimage.correlate(x, weights, output, "constant", cval)
    assert_same(y, expected.astype(output))


@pytest.mark.parametrize("cval", [0, 3, np.nan])
@pytest.mark.parametrize("lines", [([1, 2, 1], [-1, 0, 1], [3, 6], [2, 5]), ([0.1, 0.7],) * 4])
def test_separable_weights_may_span_any_number_of_axes(lines, cval, rng):
    x, weights = rng.standard_normal((4, 5, 6, 7)), np.einsum("a,b,c,d", *lines)
    x[2, 2, 2, 2] = np.inf
    keywords = {"mode": "constant", "cval": cval}
    assert_close(ndimage.convolve(x, weights, **keywords), scipys.convolve(x, weights, **keywords))


@each_function
@pytest.mark.parametrize("dtype", ["u1", ">i2", "i8"])
def test_integers_are_rounded_once_and_saturated(name, dtype, rng):
    x, limits = rng.integers(0, 256, (5, 9, 11)).astype(dtype), np.iinfo(dtype)
    for call in calls(name, 3, 2):
        y, exact = call(x), getattr(scipys, name)(x.astype(float), **call.keywords)
        assert y.dtype == x.dtype.newbyteorder("=")
        assert abs(y - exact.clip(limits.min, limits.max)).max() < 0.501


def test_sums_of_integers_are_exact(rng):
    x = rng.integers(0, 2**16, (12, 13), np.uint16)
    weights = rng.integers(-999, 999, (3, 3))
    assert_same(ndimage.correlate(x, weights, np.int32), scipys.correlate(x, weights, np.int32))
    huge = np.array([2**62 + 1, -5])
    assert_same(ndimage.gaussian_filter(huge, 0), huge)
    assert ndimage.uniform_filter(huge, 1, np.uint8).tolist() == [255, 0]


def test_a_narrow_output_does_not_narrow_the_sums(rng):
    x = 1e9 + rng.standard_normal((9, 9))
    assert_close(ndimage.laplace(x, np.float32), scipys.laplace(x, np.float32), 1e-5)


def test_bools_float16_and_tiny_weights(rng):
    x = rng.random((12, 13)) < 0.5
    assert_same(ndimage.uniform_filter(x), scipys.uniform_filter(1.0 * x) > 0.5)
    half = rng.random((4, 12, 13)).astype(np.float16)
    expected = ndimage.gaussian_filter(half.astype(np.float32), 1).astype(np.float16)
    assert_same(ndimage.gaussian_filter(half, 1), expected)
    assert ndimage.correlate(np.ones(3), [1e-30]).tolist() == [1e-30] * 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sigma", [3, 40, 110])
def test_kernels_wider_than_the_input(sigma, mode, rng):
    x = rng.random((5, 1, 20))
    keywords = {"mode": mode, "cval": 2}
    y = ndimage.gaussian_filter(x, sigma, **keywords)
    assert_close(y, scipys.gaussian_filter(x, sigma, **keywords))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)])
def test_arrays_of_one_value_or_none(shape):
    x, doubling = np.full(shape, 3.0), np.full((1,) * len(shape), 2)
    for name, *rest in [("laplace",), ("gaussian_filter", 1), ("convolve", doubling)]:
        y, expected = getattr(ndimage, name)(x, *rest), getattr(scipys, name)(x, *rest)
        assert y.shape == shape
        assert_close(y, expected)


@pytest.mark.parametrize("name", [*SMOOTHING, "correlate", "convolve1d"])
@pytest.mark.parametrize("shape", SHAPES[:4], ids=len)
@pytest.mark.parametrize("exact", [True, False])
def test_missing_values(name, shape, exact, rng):
    x = rng.standard_normal(shape)
    x[rng.random(shape) < 0.3] = x[2:] = np.nan
    x[-1] = 1
    for call, cval in zip(calls(name, len(shape)), [0, 2.5, np.nan, np.nan], strict=True):
        keywords = {key: value for key, value in call.keywords.items() if key != "order"}
        if "weights" in keywords:
            keywords["weights"] = -abs(keywords["weights"])
        function, valid = getattr(scipys, name), ~np.isnan(x)
        total = function(np.nan_to_num(x), **keywords | {"cval": np.nan_to_num(cval)})
        weight = function(1.0 * valid, **keywords | {"cval": 1 - np.isnan(cval)})
        whole = function(np.ones(shape), **keywords | {"cval": 1})
        expected = total * whole / np.where(abs(weight) < 1e-15, np.nan, weight)
        keywords |= {"cval": cval, "exact": exact, "nan_policy": "omit"}
        assert_close(call.func(x, **keywords), expected, 1e-9)


def test_an_omitted_nan_and_an_infinity_under_a_zero_weight():
    x = np.array([1, np.nan, 3, np.inf, 5, 7])
    y = ndimage.correlate(x, [1, 0, 1], mode="nearest", nan_policy="omit")
    assert y.tolist() == [2, 4, np.inf, 8, np.inf, 12]


@each_function
def test_signatures_start_with_scipys(name):
    ours, theirs = (inspect.signature(getattr(each, name)).parameters for each in (ndimage, scipys))
    theirs = [each for each in theirs.values() if each.kind is not each.VAR_KEYWORD]
    for one, other in zip(ours.values(), theirs, strict=False):
        assert (one.name, one.kind, one.default) == (other.name, other.kind, other.default)


def test_other_names_point_to_scipy():
    with pytest.raises(AttributeError, match=r"median_filter.*scipy\.ndimage"):
        ndimage.median_filter  # noqa: B018


def test_it_loads_on_demand_and_without_scipy():
    script = (
        "import sys, fastequi; assert 'fastequi.ndimage' not in sys.modules;"
        "from fastequi import ndimage; assert 'scipy.ndimage' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=TESTS.parent)
