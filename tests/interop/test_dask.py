"""A Dask array's result is lazy, and equals the in-memory one bit for bit."""

import importlib
import itertools
import pickle
import sys

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fastequi import Conv2d, conv2d, set_num_threads
from fastequi.cpu.engine import threads
from fastequi.problem.geometry import Slide
from fastequi.problem.options import MODES

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
chunked = importlib.import_module("fastequi.interop.chunked")  # which needs Dask

KERNEL = np.arange(9, dtype=np.float32).reshape(3, 3) / 7


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_equals_in_memory(x, chunks, *arguments, **options):
    expected = conv2d(x, *arguments, **options)
    lazy = conv2d(da.from_array(x, chunks), *arguments, **options)
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), expected, strict=True)
    return lazy


def chunkings(size):
    """Uneven chunks, empty ones included."""
    cuts = st.lists(st.integers(0, size), max_size=3).map(sorted)
    return cuts.map(lambda cuts: tuple(b - a for a, b in itertools.pairwise([0, *cuts, size])))


def pairs(values):
    return st.tuples(values, values)


@settings(max_examples=120)
@given(
    data=st.data(),
    size=pairs(st.integers(1, 12)),
    kernel=pairs(st.integers(1, 4)),
    stride=pairs(st.integers(1, 4)),
    dilation=pairs(st.integers(1, 3)),
    padding=st.sampled_from(["same", "full", "valid"]) | pairs(pairs(st.integers(0, 15))),
    padding_mode=pairs(st.sampled_from(MODES)),
    flip=st.booleans(),
)
def test_every_mode_stride_and_chunking(data, size, kernel, **options):
    x, weight = noise(*size), noise(*kernel)
    options["fill"] = 0.3 if "constant" in options["padding_mode"] else 0
    try:
        conv2d(x, weight, **options)
    except ValueError as error:
        assume("larger than the padded input" not in str(error))
    chunks = data.draw(st.tuples(*map(chunkings, size)))
    lazy = assert_equals_in_memory(x, chunks, weight, 0.5, **options)
    computed = lazy.map_blocks(lambda block: np.full((1, 1), block.size), chunks=(1, 1), dtype=int)
    np.testing.assert_array_equal(computed.compute(scheduler="sync"), np.outer(*lazy.chunks))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("weight", "groups", "channel_chunks"),
    [
        ((3, 3), 1, (1, 2, 3)),
        ((6, 1, 3, 3), 6, (1, 2, 3)),
        ((6, 2, 3, 3), 3, (2, 4)),
        ((2, 6, 3, 3), 1, (2,)),
    ],
)
def test_channels_stay_apart_unless_they_share_a_group(layout, weight, groups, channel_chunks):
    order = (0, 2, 3, 1) if layout == "NHWC" else (0, 1, 2, 3)
    chunks = ((2, 1), (1, 2, 3), (4, 5), (7, 1, 2))
    lazy = assert_equals_in_memory(
        noise(3, 6, 9, 10).transpose(order),
        tuple(chunks[axis] for axis in order),
        noise(*weight),
        noise(sum(channel_chunks)),
        groups=groups,
        layout=layout,
        padding_mode="circular",
    )
    assert lazy.chunks[0] == (2, 1)
    assert lazy.chunks[order.index(1)] == channel_chunks


@pytest.mark.parametrize("layout", [None, "NHWC"])
def test_a_plane_gains_a_channel_axis(layout):
    assert_equals_in_memory(noise(9, 10), 4, noise(2, 1, 3, 3), layout=layout)


def test_a_narrow_chunk_is_not_taken_for_a_photo():
    assert_equals_in_memory(noise(20, 20, 21), (20, 20, 3), KERNEL)


def test_an_empty_batch():
    assert_equals_in_memory(noise(0, 2, 8, 8), 4, KERNEL, padding_mode="reflect")


@pytest.mark.parametrize("fill", [0.5, -300, 2j])
def test_a_fill_that_the_input_type_cannot_hold(fill):
    x = np.arange(90, dtype=np.uint8).reshape(9, 10)
    assert_equals_in_memory(x, 4, KERNEL, padding=7, padding_mode="constant", fill=fill)


def test_types_and_activations_reach_the_chunks():
    x = (50 * noise(9, 10)).astype(">f4")
    assert_equals_in_memory(x, 4, KERNEL, activation=("leaky_relu", 0.5), dtype=np.int8)


def test_a_large_kernel_that_spans_several_chunks():
    assert_equals_in_memory(noise(40, 40), 9, noise(25, 25), padding_mode="symmetric")


def test_a_layer_can_be_chained_and_its_graph_pickled():
    layer, x = Conv2d(KERNEL, padding_mode="circular"), noise(9, 10)
    lazy = pickle.loads(pickle.dumps(layer(layer(da.from_array(x, 4)))))
    np.testing.assert_array_equal(lazy.compute(), layer(layer(x)))


def test_only_the_chunks_that_are_needed_are_read():
    read = []

    def load(block_id=None):
        read.append(block_id)
        return np.ones((4, 4), np.float32)

    x = da.map_blocks(load, chunks=((4,) * 5,) * 2, meta=np.empty((0, 0), np.float32))
    lazy = conv2d(x, KERNEL, padding_mode=("circular", "zeros"))
    assert not read
    lazy[0, 0].compute(scheduler="sync")
    assert sorted(read) == [(row, column) for row in (0, 1, 4) for column in (0, 1)]


def test_weights_are_read_at_the_call():
    x, weight = noise(9, 10), KERNEL.copy()
    lazy = da.from_array(x, 4)
    first = conv2d(lazy, weight)
    weight *= 2
    both = da.stack([first, conv2d(lazy, weight)]).compute()
    np.testing.assert_array_equal(both, [conv2d(x, KERNEL), conv2d(x, weight)])
    assert conv2d(lazy, KERNEL).name == first.name


@pytest.mark.parametrize(
    ("options", "chunks"),
    [
        ({"padding": "same"}, (10, 10, 10, 4)),
        ({"padding": "valid"}, (10, 10, 10, 2)),
        ({"padding": 12}, (10, 10, 10, 10, 10, 6)),
        ({"padding": "same", "stride": 3}, (4, 4, 4)),
    ],
)
def test_regular_chunks_stay_regular(options, chunks):
    assert conv2d(da.ones((34, 34), chunks=10), KERNEL, **options).chunks == (chunks, chunks)


def test_a_task_starts_no_threads(monkeypatch):
    launches = []
    monkeypatch.setattr(threads, "layer", lambda: "pool")
    monkeypatch.setattr(threads, "_run_on_pool", lambda *job: launches.append(job))
    set_num_threads(2)
    x = noise(1, 1999, 1001)  # a size of its own, since its plan is cached with the patches
    conv2d(da.from_array(x, -1), KERNEL).compute(scheduler="sync")
    assert not launches
    conv2d(x, KERNEL)
    assert launches


@pytest.mark.parametrize("shift", [-30, -5, 0, 3, 30])
@pytest.mark.parametrize("mode", ["constant", "circular"])
@pytest.mark.parametrize("chunks", [4, -1])
def test_negative_padding_crops(shift, mode, chunks):
    x = noise(9, 10)
    slides = Slide(9, 1, 1, 1, shift, -shift, mode, 0), Slide(10, 1, 1, 1, 0, 0, mode, 0)
    lazy = chunked.map_windows(
        lambda array, block: np.pad(array, block.padding),
        da.from_array(x, chunks),
        slides,
        None,
        x.dtype,
    )
    padded = np.pad(x, ((30, 30), (0, 0)), "wrap" if mode == "circular" else mode)
    np.testing.assert_array_equal(lazy.compute(), padded[30 - shift :][:9])


@pytest.mark.parametrize(
    ("shape", "weight"),
    [((3, 8, 8), (4, 2, 3, 3)), ((2, 2), (3, 3)), ((64, 64, 3), (3, 3)), ((8,), (3, 3))],
)
def test_errors_come_at_the_call_as_they_do_in_memory(shape, weight):
    messages = []
    for x in np.ones(shape), da.ones(shape, chunks=2):
        with pytest.raises(ValueError) as error:
            conv2d(x, np.ones(weight))
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_what_only_a_dask_array_refuses():
    x = da.ones((8, 8), chunks=4)
    with pytest.raises(TypeError, match=r"out.*Dask"):
        conv2d(x, KERNEL, out=np.empty((6, 6)))
    with pytest.raises(ValueError, match="stream"):
        conv2d(x, KERNEL, stream=1)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        conv2d(x[x[:, 0] > 0], KERNEL)
    with pytest.raises(TypeError, match="Delayed"):
        conv2d(x.to_delayed()[0, 0], KERNEL)
    with pytest.raises(TypeError, match="masked"):
        conv2d(da.ma.masked_less(x, 0), KERNEL)
    with dask.config.set({"array.query-planning": True}), pytest.raises(ValueError, match="query"):
        conv2d(x, KERNEL)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "fastequi.interop.chunked")
    monkeypatch.delattr("fastequi.interop.chunked")
    monkeypatch.setitem(sys.modules, "dask.task_spec", None)
    with pytest.raises(ImportError, match=r"pip install 'fastequi\[dask\]'"):
        conv2d(da.ones((8, 8)), KERNEL)
