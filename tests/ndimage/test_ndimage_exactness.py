"""Shifts, crops, layouts, blocks and chunks change no bit, and scratch stays small."""

import tracemalloc

import numpy as np
import pytest
from ndimage_calls import calls
from support import assert_same

from fastequi import ndimage
from fastequi.ndimage import host

each_function = pytest.mark.parametrize("name", ndimage.__all__)
each_shape = pytest.mark.parametrize("shape", [(90,), (23, 41), (14, 19, 20)], ids=len)


@pytest.fixture
def x(shape, rng):
    x = rng.standard_normal(shape, np.float32)
    x.flat[[3, x.size // 2]] = np.nan, np.inf
    return x


@each_function
@each_shape
def test_shifts_crops_and_layouts(name, x):
    axes, inside = tuple(range(x.ndim)), (slice(4, -4),) * x.ndim
    crop = (slice(1, -2),) * x.ndim
    for call in calls(name, x.ndim, 2, "wrap"):
        y = call(x)
        assert_same(call(np.roll(x, 5, axes)), np.roll(y, 5, axes))
        assert_same(call(x[crop])[inside], y[crop][inside])
        assert_same(call(np.asfortranarray(x)), y)
        assert_same(call(np.flip(np.flip(x).copy()), output=np.empty_like(y, order="F")), y)


@pytest.mark.parametrize("taps", [5, 31, 300, 401])
@pytest.mark.parametrize("scale", [1, 1e-41])
def test_a_line_sums_alike_along_any_axis(taps, scale, rng):
    x = (rng.standard_normal((1024, 20)) * scale).astype(np.float32)
    for weights in (rng.random(taps), np.full(taps, 1 / taps)):
        y = ndimage.correlate1d(x, weights, 0)
        assert_same(ndimage.correlate1d(x.T.copy(), weights, 1).T, y)
        assert_same(ndimage.correlate1d(x[:, :3].copy(), weights, 0), y[:, :3])


def test_colours_first_or_last(rng):
    x = rng.random((30, 40, 3), np.float32)
    planar = ndimage.gaussian_filter(x.transpose(2, 0, 1).copy(), (0, 1, 2))
    assert_same(ndimage.gaussian_filter(x, (1, 2, 0)), planar.transpose(1, 2, 0))


@each_function
@each_shape
def test_blocks(name, x, monkeypatch):
    for call in calls(name, x.ndim, 3):
        y = call(x)
        with monkeypatch.context() as patch:
            patch.setattr(host, "BLOCK_BYTES", 64)
            assert_same(call(x, device="cpu"), y)  # a new keyword, so that no plan is kept


@each_function
@each_shape
def test_dask_chunks(name, x):
    dask_array = pytest.importorskip("dask.array")
    chunked = dask_array.from_array(x, [(3, size // 2, size - 3 - size // 2) for size in x.shape])
    for call in calls(name, x.ndim, 2):
        y = call(chunked)
        assert isinstance(y, dask_array.Array) and y.dtype == x.dtype
        assert_same(y.compute(scheduler="sync"), call(x))


@pytest.mark.parametrize("shape", [(100, 250, 250), (6, 1000, 1000)])
@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("name", ["gaussian_filter", "gaussian_gradient_magnitude"])
def test_a_volume_has_no_full_size_intermediate(name, mode, shape):
    x, out = np.ones(shape), np.empty(shape)
    call = getattr(ndimage, name)
    call(x, 1, output=out, mode=mode)
    tracemalloc.start()
    call(x, 1, output=out, mode=mode)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2
