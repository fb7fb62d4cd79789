"""The host's side of a GPU call: devices, kinds of array, launches and memory."""

import ctypes
import gc
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import programs
import pytest
from calls import ranked_calls
from fake_libraries import FakeArray, libraries
from hypothesis import given, settings
from structures import bell
from support import assert_same, noise

import fastequi as fe
from fastequi.cuda import driver
from fastequi.interop.arrays import as_array

rng = np.random.default_rng(0)
X, W, B = noise(rng, (2, 3, 6, 7)), noise(rng, (3, 3, 3, 3)), noise(rng, (3,))
OPTIONS = {"padding_mode": "circular"}


@pytest.fixture(scope="module")
def expected():
    return fe.conv2d(X, W, B, **OPTIONS)


@pytest.fixture
def layer():
    return fe.Conv2d(W, B, **OPTIONS)


def streams(fake, name):
    place = {"cuLaunchKernel": 9, "cuEventRecord": 2, "cuStreamWaitEvent": 1}[name]
    return [call[place] for call in fake.calls if call[0] == name]


@libraries()
def test_same_kind_comes_back(library, layer, expected, to_host):
    x, weight, bias = map(library.array, (X, W, B))
    for y in (
        layer(x),
        fe.conv2d(x, weight, bias, **OPTIONS),
        fe.conv2d(x, W, B, device="cuda", **OPTIONS),
        fe.conv2d(x, weight, bias, device="cpu", **OPTIONS),
        fe.Conv2d(weight, bias, device="auto", **OPTIONS)(x),
    ):
        assert isinstance(y, library.kind)
        assert_same(to_host(y), expected)
    for device in ("cuda", "cpu"):
        assert_same(fe.conv2d(X, weight, bias, device=device, **OPTIONS), expected)


@libraries("torch", "cupy", "numba")
def test_out_is_returned_and_may_be_x(library, layer, expected, to_host):
    x, out = library.array(X), library.array(np.full_like(X, np.nan))
    plan = fe.Conv2d(W, B, device="cuda", **OPTIONS).plan(X.shape, X.dtype)
    assert plan(x, out) is out and layer(x, x) is x
    assert_same(to_host(out), expected)
    assert_same(to_host(x), expected)
    with pytest.raises(ValueError, match="overlaps"):
        plan(x, x)
    with pytest.raises(ValueError, match="plan is for the CPU"):
        layer.plan(X.shape, X.dtype)(x, out)
    with pytest.raises(TypeError, match="out must be"):
        layer(x, X.copy())


@libraries("jax")
def test_jax_gets_its_own_type_for_a_float64_result(library, to_host):
    x = np.arange(42, dtype="i4").reshape(6, 7)
    assert_same(to_host(fe.conv2d(library.array(x), [[2]])), 2 * x.astype("f4"))
    with pytest.raises(TypeError, match="immutable"):
        fe.conv2d(library.array(x), [[2]], out=library.array(x))


@libraries("torch")
def test_channels_last_tensor(fake, library, layer, expected, to_host):
    import torch

    y = layer(library.array(X, memory_format=torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_same(to_host(y), expected)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_views_on_the_device(to_device, to_host, expected, device):
    wide = np.zeros((2, 3, 6, 14), "f4")
    x, out = to_device(np.repeat(X, 2, -1)), to_device(wide)
    fe.conv2d(x[:, :, :, 1::2], W, B, device=device, out=out[:, :, :, ::2], **OPTIONS)
    wide[..., ::2] = expected
    assert_same(to_host(out), wide)


def test_a_broadcast_numba_array(to_device):
    """Its interface gives no strides, as if it were contiguous."""
    pytest.importorskip("numba_cuda", reason="needs the cuda extra")
    from numba.cuda.cudadrv.devicearray import DeviceNDArray

    row, x = to_device(X[0, 0, 0]), np.broadcast_to(X[0, 0, 0], (900, 7))
    address = ctypes.c_void_p(row.__cuda_array_interface__["data"][0])
    memory = types.SimpleNamespace(device_ctypes_pointer=address)
    on_gpu = DeviceNDArray(x.shape, x.strides, x.dtype, gpu_data=memory)
    assert_same(as_array("y", fe.conv2d(on_gpu, W[0, 0])), fe.conv2d(x, W[0, 0]))
    assert_same(as_array("x", on_gpu), x)
    with pytest.raises(ValueError, match="share memory"):
        fe.conv2d(to_device(x), [[1.0]], dtype="f4", out=on_gpu)


def test_views_on_the_host(expected):
    x, out = X[:, :, ::-1].copy()[:, :, ::-1], np.zeros((7, 6, 3, 4), ">f4").T
    fe.conv2d(x, np.asfortranarray(W), B.tolist(), device="cuda", out=out[::2], **OPTIONS)
    assert np.array_equal(out[::2], expected) and not out[1::2].any()
    x = np.broadcast_to(X[0, 0, :3, :1], (3, 5, 3, 3))
    assert_same(*(fe.conv2d(x, W, layout="NHWC", device=device) for device in ("cuda", "cpu")))


def test_a_gpu_without_memory_pools(fake, expected):
    assert_same(fe.conv2d(X, W, B, device="cuda:1", **OPTIONS), expected)
    assert fake.names().count("cuMemAlloc") == fake.names().count("cuMemFree") > 0


def test_the_callers_memory_is_uploaded_only_if_the_host_waits(fake, to_device):
    """It may be pinned, and then the driver reads it after the call has returned."""

    def uploaded():
        return {call[2] for call in fake.calls if call[0] == "cuMemcpyHtoDAsync"}

    fe.conv2d(to_device(X), W, **OPTIONS)
    assert uploaded() and W.ctypes.data not in uploaded()
    fe.conv2d(X, W, device="cuda", **OPTIONS)
    assert X.ctypes.data in uploaded()


def test_empty_batch(layer, to_device):
    assert layer(to_device(X[:0])).shape == fe.conv2d(X[:0], W, device="cuda", **OPTIONS).shape


@libraries("torch", "cupy", "numba")
@pytest.mark.parametrize("stream", [0, 77])
def test_layer_call_is_one_launch_on_the_current_stream(fake, library, layer, stream):
    with library.using(stream):
        x = library.array(X)
        layer(x)
        fake.calls.clear()
        layer(x)
    queries = "cuCtx", "cuPointer", "cuStreamIsCapturing"
    work = [name for name in fake.names() if not name.startswith(queries)]
    assert work == ["cuLaunchKernel"] + ["cuEventRecord"] * bool(stream)  # the weights' last use
    assert streams(fake, "cuLaunchKernel") == [stream]


@libraries("torch", "cupy", "numba")
def test_second_gpu(fake, library, layer, expected, to_host):
    x = library.array(X, device=1)
    assert_same(to_host(layer(x)), expected)
    with pytest.raises(ValueError, match="x is on cuda:1"):
        fe.conv2d(x, W, device="cuda:0")
    with pytest.raises(ValueError, match="one device"):
        fe.conv2d(x, library.array(W, device=0))


def test_nothing_leaks(fake, to_device):
    x = to_device(X)
    gc.collect()
    before = set(fake.memory)
    layer = fe.Conv2d(W, B, device="cuda", **OPTIONS)
    layer(X), layer(X[:1]), fe.conv2d(X, W, B, device="cuda", **OPTIONS)
    with pytest.raises(ValueError, match="one device"):
        fe.conv2d(X, FakeArray(x.host), device="cuda:1", **OPTIONS)
    assert len(set(fake.memory) - before) == 1  # the layer's weights, for both sizes
    del layer
    gc.collect()
    assert set(fake.memory) == before and fake.cuCtxGetCurrent()[1] == 0


def test_layer_is_shared_by_threads_and_pickles(expected):
    layer = fe.Conv2d(W, B, device="cuda", **OPTIONS)
    with ThreadPoolExecutor(4) as pool:
        for shift, y in enumerate(pool.map(lambda i: layer(np.roll(X, i, -1)), range(8))):
            assert_same(y, np.roll(expected, shift, -1))
    assert_same(pickle.loads(pickle.dumps(layer))(X), expected)


def test_bad_arguments(fake):
    with driver.gpu(0), pytest.raises(MemoryError, match="OUT_OF_MEMORY"):
        driver.gpu(0).borrow(2**40, 0)
    x = FakeArray.of(fake, X)
    with pytest.raises(RuntimeError, match="there is no cuda:2"):
        fe.conv2d(X, W, device="cuda:2")
    with pytest.raises(TypeError, match="stream must be"):
        fe.conv2d(x, W, stream="fast")
    with pytest.raises(ValueError, match="needs a GPU"):
        fe.conv2d(X, W, stream=7)
    with pytest.raises(ValueError, match="not aligned"):
        fe.conv2d(FakeArray(x.host.reshape(-1).view("u1")[1:37].view("f4").reshape(3, 3)), W[0, 0])
    assert "cuLaunchKernel" not in fake.names()


def test_a_program_of_several_steps(rng):
    arrays = programs.arrays(rng)
    assert_same(programs.small_network("cuda").call(arrays), programs.step_by_step(*arrays))


@settings(max_examples=settings.default.max_examples // 3)
@given(ranked_calls(dtypes=("f4", "f4", "c8"), values=noise))
def test_any_rank_stack_and_border(call):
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
