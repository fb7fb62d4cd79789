"""The toolkit takes every kind of array, and gives the same bits for each."""

import threading
import weakref

import numpy as np
import pytest
from support import assert_same, in_layout, noise
from toolkit_calls import CALLS

import fastequi as fe

X = noise(np.random.default_rng(1), (3, 3, 12, 18))
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_call
def test_views_and_byte_orders(call):
    reversed_view = X[::-1, ::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1, ::-1]
    for x in (reversed_view, np.asfortranarray(X), X.astype(">f4"), X.repeat(2, 3)[..., ::2]):
        assert_same(call(x), call(X))


@each_call
def test_pytorch_and_jax(call):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    tensor = torch.from_numpy(X)
    for x in (tensor, tensor.contiguous(memory_format=torch.channels_last), jax.numpy.asarray(X)):
        y = call(x)
        assert type(y) is type(x)
        np.testing.assert_array_equal(y, call(X))


@each_call
@pytest.mark.parametrize(("layout", "rank"), [("NCHW", 4), ("NHWC", 4), ("NHWC", 3)])
def test_dask(call, layout, rank):
    da = pytest.importorskip("dask.array")
    x = in_layout(X[(0,) * (4 - rank)], layout)
    y, expected = (
        call(da.from_array(x, (2, 2, 5, 2)[-rank:]), layout=layout),
        call(x, layout=layout),
    )
    assert (type(y), y.shape, y.dtype) == (da.Array, expected.shape, expected.dtype)
    assert_same(y.compute(), expected)


@pytest.mark.parametrize("dtype", ["f8", "c8", "u1"])
def test_the_mean_of_a_chunked_plane_has_the_same_bits(dtype, rng):
    da = pytest.importorskip("dask.array")
    x = abs(noise(rng, (300, 250), "f8") * 50).astype(dtype)
    x *= 1 + 2j if dtype == "c8" else 1
    chunked = da.from_array(x, ((100, 0, 200), (70, 180)))
    assert_same(fe.global_avg_pool2d(chunked).compute(), fe.global_avg_pool2d(x))


@pytest.mark.parametrize("pool", [fe.global_avg_pool2d, fe.global_max_pool2d])
@pytest.mark.parametrize("rows", [(12,), (0, 12), (5, 0, 7)])
def test_global_pools_skip_empty_chunks(pool, rows):
    da = pytest.importorskip("dask.array")
    chunked = da.from_array(X, ((1, 0, 2), (0, 2, 1), rows, (18,)))
    assert_same(pool(chunked).compute(), pool(X))
    assert_same(pool(chunked[1:, 1] * 2)[1].compute(), pool(X[2, 1] * 2))


@pytest.mark.parametrize("pool", [fe.global_avg_pool2d, fe.global_max_pool2d])
def test_a_chunked_plane_is_never_all_in_memory(pool):
    da = pytest.importorskip("dask.array")
    alive, most, lock = weakref.WeakValueDictionary(), [], threading.Lock()

    def load(block):
        chunk = np.full(block.shape, 3, "f4")
        with lock:
            alive[len(most)] = chunk
            most.append(len(alive))
        return chunk

    x = da.empty((80, 80), chunks=10).map_blocks(load, meta=np.empty((0, 0), "f4"))
    assert pool(x).compute(scheduler="synchronous") == 3
    assert max(most) < x.npartitions // 4


def test_the_checker_gives_dask_arrays_to_the_function():
    da = pytest.importorskip("dask.array")
    report = fe.check_equivariance(lambda x: x.map_blocks(abs), da.from_array(X, 9), [(1, 2)])
    assert report.verdict == "equivariant"
