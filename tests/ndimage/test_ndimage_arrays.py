"""Other libraries' arrays, `output`, and what is refused."""

import numpy as np
import pytest
from ndimage_calls import calls
from support import assert_same

from fastequi import ndimage

X = np.random.default_rng(0).random((6, 8, 9), np.float32)
each_function = pytest.mark.parametrize("name", ndimage.__all__)


@each_function
def test_output_may_be_the_input_or_overlap_it(name):
    for call in calls(name, 3, 2):
        x, both = X.copy(), np.concatenate([X, X[:1]])
        assert call(x, output=x) is x
        assert_same(x, call(X))
        assert_same(call(both[:-1], output=both[1:]), call(X))


def test_weights_may_change_between_calls():
    weights = np.ones(3)
    ndimage.correlate1d(X, weights)
    weights[:] = 0, 1, 0
    assert_same(ndimage.correlate1d(X, weights), X)


@each_function
def test_tensors(name):
    torch = pytest.importorskip("torch")
    (call,) = calls(name, 3, 1)
    assert_same(call(torch.from_numpy(X)).numpy(), call(X))
    assert call(torch.from_numpy(X), output=torch.float64).dtype is torch.float64
    out = torch.empty(X.shape)
    assert call(torch.from_numpy(X), output=out) is out
    assert_same(out.numpy(), call(X))
    with pytest.raises(TypeError, match="gradient"):
        call(torch.ones(X.shape, requires_grad=True))


@pytest.mark.parametrize("is_lazy", [False, True])
def test_labels_are_kept(is_lazy):
    xarray = pytest.importorskip("xarray")
    x = xarray.DataArray(X, {"t": np.arange(6)}, ("t", "y", "x"), attrs={"title": "rain"})
    y = ndimage.uniform_filter(x.chunk(t=2) if is_lazy else x, 2)
    assert (y.chunks is not None) == is_lazy
    assert y.identical(x.copy(data=ndimage.uniform_filter(X, 2)))


def test_units_are_kept_or_refused():
    units = pytest.importorskip("astropy.units")
    x, expected = X * units.m, ndimage.sobel(X, mode="constant", cval=2000)
    y = ndimage.sobel(x, mode="constant", cval=2 * units.km)
    assert y.unit == units.m
    assert_same(y.value, expected)
    assert ndimage.sobel(x, output=x, mode="constant", cval=2000) is x
    assert_same(x.value, expected)
    for bad in ({"sigma": 1 * units.m}, {"sigma": 1, "cval": 1 * units.s}):
        with pytest.raises(TypeError, match="unit"):
            ndimage.gaussian_filter(x, **bad)
    with pytest.raises(TypeError, match="unit"):
        ndimage.convolve1d(X, np.ones(3) * units.m)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_masks_need_omit(dtype):
    x = np.ma.array((X * 200).astype(dtype), mask=X < 0.2)
    with pytest.raises(TypeError, match="omit"):
        ndimage.gaussian_filter(x, 1)
    with_nans = x.astype(np.float32).filled(np.nan)
    expected = ndimage.gaussian_filter(with_nans, 1, output=dtype, nan_policy="omit")
    assert_same(ndimage.gaussian_filter(x, 1, nan_policy="omit"), expected)


def test_dask_arrays_take_a_type_and_no_array_as_output():
    x = pytest.importorskip("dask.array").from_array(X, 4)
    assert_same(ndimage.laplace(x, np.int8).compute(), ndimage.laplace(X, np.int8))
    with pytest.raises(TypeError, match="store"):
        ndimage.laplace(x, X.copy())


_TANGLED = np.arange(16).reshape(2, 2, 2, 2)
REFUSALS = [
    ("correlate", {"weights": np.ones((3, 3))}, RuntimeError, "axes="),
    ("correlate", {"weights": np.ones((0, 3, 3))}, RuntimeError, "empty"),
    ("correlate", {"weights": np.ones((1, 1, 1), object)}, RuntimeError, "supported types"),
    ("correlate", {"weights": [1], "axes": 0, "mode": ["wrap"]}, RuntimeError, "one mode"),
    ("correlate1d", {"weights": [1j]}, RuntimeError, "complex"),
    ("correlate1d", {"weights": [1, -1], "nan_policy": "omit"}, ValueError, "one sign"),
    ("convolve1d", {"weights": [1, 1], "origin": 1}, ValueError, "from -1 to 0"),
    ("gaussian_filter", {"sigma": 1, "order": 1, "nan_policy": "omit"}, ValueError, "one sign"),
    ("gaussian_filter", {"sigma": 1, "nan_policy": "raise"}, ValueError, "nan_policy"),
    ("gaussian_filter", {"sigma": (1, 1, np.nan)}, ValueError, "sigma"),
    ("gaussian_filter", {"sigma": (1, 1)}, RuntimeError, "sigma has 2"),
    ("gaussian_filter", {"sigma": 1, "truncate": -4}, ValueError, "truncate"),
    ("gaussian_filter", {"sigma": 1, "axes": (0, -3)}, ValueError, "unique"),
    ("gaussian_filter", {"sigma": 1, "mode": ("wrap", "wrap", "zeros")}, RuntimeError, "mirror"),
    ("gaussian_filter1d", {"sigma": 0}, ValueError, "positive"),
    ("uniform_filter", {"size": "3"}, TypeError, "size"),
    ("uniform_filter1d", {"size": 0}, RuntimeError, "size"),
    ("uniform_filter1d", {"size": 3.0}, TypeError, "integer"),
    ("sobel", {"axis": 3}, np.exceptions.AxisError, "out of range"),
    ("sobel", {"cval": 1j}, TypeError, "complex input"),
    ("laplace", {"device": "gpu"}, ValueError, "device"),
    ("laplace", {"exact": "no"}, TypeError, "exact"),
]


@pytest.mark.parametrize(("name", "keywords", "error", "words"), REFUSALS)
def test_bad_arguments_write_nothing(name, keywords, error, words):
    out = np.zeros_like(X)
    with pytest.raises(error, match=words):
        getattr(ndimage, name)(X, output=out, **keywords)
    assert not out.any()


def test_bad_arrays():
    with pytest.raises(RuntimeError, match="shape"):
        ndimage.laplace(X, X[1:].copy())
    with pytest.raises(ValueError, match="read-only"):
        ndimage.laplace(X, np.broadcast_to(X.copy(), X.shape))
    with pytest.raises(ValueError, match="share memory"):
        ndimage.laplace(X, np.lib.stride_tricks.as_strided(X.copy(), strides=(0, 36, 4)))
    with pytest.raises(RuntimeError, match="supported types"):
        ndimage.laplace(X.astype(object))
    with pytest.raises(RuntimeError, match="cannot be separated"):
        ndimage.correlate(X[None], _TANGLED)
