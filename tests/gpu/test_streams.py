"""A call's kernels run after it has returned, or in a graph. What they need must be there then."""

import gc
import weakref

import numpy as np
import pytest
from fake_libraries import FakeArray, FakeStream, FakeTorch, libraries
from support import noise

import fastequi as fe
from fastequi.api.calls import PLANS
from fastequi.cuda import driver

rng = np.random.default_rng(0)
X, W, B = noise(rng, (1, 3, 6, 6)), noise(rng, (3, 3, 3, 3)), noise(rng, (3,))
OPTIONS = {"padding_mode": "reflect"}
CURRENT, OTHER = 77, 88

# Of x, a weight and a bias. Each leaves nothing behind that holds its plan's memory.
CALLS = {
    "layer": lambda x, w, b, **k: fe.Conv2d(W, B, **OPTIONS)(x, **k),
    "adjoint": lambda x, w, b, **k: fe.Conv2d(W, **OPTIONS).adjoint(x, **k),
    "conv2d": lambda x, w, b, **k: fe.conv2d(x, w, b, **OPTIONS, **k),
    "transpose": lambda x, w, b, **k: fe.conv_transpose2d(x, w, b, **OPTIONS, **k),
    "gaps": lambda x, w, b, **k: fe.conv_transpose2d(x, w, None, 4, **k),
    "weight gradient": lambda x, w, b, **k: fe.conv2d_weight_grad(x, W.shape, x, **OPTIONS, **k),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def evict_plans():
    PLANS.clear()
    gc.collect(1)


def fill_later(fake, array, stream):
    """Queue the work that makes x, as the caller's library would."""
    view = FakeArray.over(array).host
    view[...] = np.nan
    fake.streams.enqueue(stream, lambda: np.copyto(view, X))


def assert_right(y, call):
    np.testing.assert_allclose(FakeArray.over(y).host, call(X, W, B), atol=1e-4)


@each_call
@pytest.mark.parametrize("stream", [0, 2, CURRENT])
def test_weights_and_constants_outlive_their_kernels(fake, call, stream):
    arrays = [FakeArray.of(fake, array, stream=stream) for array in (X, W, B)]
    gc.collect()
    before = set(fake.memory)
    with fake.busy():
        y = call(*arrays)
        fake.streams.destroyed.add(CURRENT)
        evict_plans()
        fake.streams.destroyed.clear()
    assert_right(y, call)
    assert set(fake.memory) - before == {y.host.ctypes.data}


@each_call
@libraries("torch")
def test_a_graph_of_a_first_call_outlives_layers_and_plans(fake, library, call):
    arrays = [library.array(array) for array in (X, W, B)]
    with library.using(CURRENT), fake.capture(CURRENT) as replay:
        fill_later(fake, arrays[0], CURRENT)
        y = call(*arrays)
    evict_plans()
    replay()
    assert_right(y, call)


@each_call
@libraries("torch", "cupy", "numba")
@pytest.mark.parametrize("has_joined", [False, True])
def test_a_given_stream_waits_within_a_graph(fake, library, call, has_joined):
    with library.using(CURRENT):
        arrays = [library.array(array) for array in (X, W, B)]
        with fake.capture(CURRENT) as replay:
            if has_joined:
                fake.order(CURRENT, OTHER)
            fill_later(fake, arrays[0], CURRENT)
            y = call(*arrays, stream=FakeStream(OTHER))
            fake.order(OTHER, CURRENT)
    replay()
    assert_right(y, call)
    assert type(library) is not FakeTorch or library.allocated_in_capture


@pytest.mark.parametrize("is_blocking", [False, True])
def test_a_graph_does_not_wait_for_streams_outside_it(fake, is_blocking):
    x, out = FakeArray.of(fake, X), FakeArray.of(fake, 0 * X)
    with fake.capture(OTHER, is_blocking) as replay:
        CALLS["layer"](x, None, None, out=out, stream=OTHER)
    replay()
    assert_right(out, CALLS["layer"])


def test_a_graph_refuses_what_it_cannot_hold_and_goes_on(fake):
    x, weight = (FakeArray.of(fake, array, 1, CURRENT) for array in (X, W))
    with fake.capture(CURRENT, is_blocking=True):
        for arguments in (x, W), (x, weight), (X, W):
            with pytest.raises(RuntimeError, match="cannot capture"):
                fe.conv2d(*arguments, device="cuda:1")


@pytest.mark.parametrize("is_blocking", [False, True])
def test_a_layer_may_be_collected_during_a_capture(fake, is_blocking):
    gc.collect()
    before, layers = set(fake.memory), [fe.Conv2d(W, device="cuda") for _ in range(2)]
    for index in range(2):
        layers[index](X)
    with fake.capture(CURRENT, is_blocking):
        layers.pop()
    layers.pop()
    assert set(fake.memory) == before


@libraries("torch", "cupy", "numba")
def test_a_given_stream_waits_for_the_current_one_and_owns_the_result(fake, library):
    layer = fe.Conv2d(W, B, **OPTIONS)
    with library.using(CURRENT):
        layer(x := library.array(X))
        fake.calls.clear()
        with fake.busy():
            fill_later(fake, x, CURRENT)
            y = layer(x, stream=FakeStream(OTHER))
    assert_right(y, CALLS["layer"])
    assert (y.stream if type(y) is FakeArray else library.allocated_on[-1]) == OTHER
    assert not {"cuStreamSynchronize", "cuEventSynchronize"} & set(fake.names())


def test_an_out_that_has_its_own_stream_waits_for_the_result(fake):
    x, out = FakeArray.of(fake, X, stream=CURRENT), FakeArray.of(fake, X, stream=OTHER)
    layer = fe.Conv2d(W, B, **OPTIONS)
    with fake.busy():
        fake.streams.enqueue(OTHER, lambda: out.host.fill(0))
        layer(x, out)
        fake.streams.finish(fake.streams.mark(OTHER))
        assert_right(out, CALLS["layer"])
    assert_right(out, CALLS["layer"])


@libraries("torch")
@pytest.mark.parametrize("kind", [int, FakeStream])
def test_pytorch_reuses_x_only_after_a_stream_that_is_gone(fake, library, kind):
    layer = fe.Conv2d(W, B, **OPTIONS)
    with fake.busy():
        y = layer(library.array(X), stream=kind(OTHER))
        assert library.lent and OTHER not in library.lent
        for stream in library.lent:  # what its allocator waits for
            fake.streams.finish(fake.streams.mark(stream))
        assert_right(y, CALLS["layer"])


@libraries("torch")
def test_a_stream_lives_on_once_pytorch_has_taken_memory_on_it(fake, library):
    class Owner:
        cuda_stream = 99

    alive = weakref.ref(owner := Owner())
    CALLS["layer"](library.array(X), None, None, stream=owner)
    del owner
    assert alive()


@libraries("cupy", "numba", "jax")
def test_arrays_of_another_stream_live_until_the_kernels_end(fake, library):
    x = FakeArray.of(fake, X, stream=OTHER)
    with fake.busy():
        alive = weakref.ref(weight := library.array(W))
        fe.conv2d(x, weight)
        del weight
        fe.conv2d(x, x[0, 0])
        assert alive() is not None
    fe.conv2d(x, x[0, 0])
    assert not driver.gpu(0).held


def test_an_upload_lives_until_the_driver_has_read_it(fake):
    x = FakeArray.of(fake, X)
    with fake.busy():
        y = CALLS["conv2d"](x, W, B)
        others = [np.full_like(array, np.nan) for array in (W, B) * 8]
    assert_right(y, CALLS["conv2d"])
    del others


def test_a_result_keeps_the_stream_that_it_names(fake):
    class Foreign:
        __cuda_array_interface__ = FakeArray.of(fake, X, stream=CURRENT).__cuda_array_interface__

    layer, alive = fe.Conv2d(W, **OPTIONS), weakref.ref(x := Foreign())
    y = layer(x)
    del x
    assert y.stream == CURRENT and alive()
    assert layer(y).stream is y.stream  # and a loop of calls keeps no chain of them
