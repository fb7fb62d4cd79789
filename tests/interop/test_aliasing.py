"""`out` may be the same memory as an input, even at another address."""

import os
import tracemalloc
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from support import assert_same, noise

import fastequi as fe
from fastequi.interop import aliasing

SHAPE = 300, 300
KERNEL = noise(np.random.default_rng(1), (5, 5))
LAYER = fe.Conv2d(KERNEL, padding_mode="circular")
CALLS = {
    "conv2d": lambda x, out: fe.conv2d(x, KERNEL, padding_mode="circular", out=out),
    "layer": LAYER,
    "plan": lambda x, out: LAYER.plan(x.shape, x.dtype)(x, out),
    "adjoint": lambda x, out: LAYER.adjoint(x, out=out),
    "conv_transpose2d": lambda x, out: fe.conv_transpose2d(x, KERNEL, padding=2, out=out),
}


@pytest.fixture
def path(tmp_path, rng):
    noise(rng, (700, 300)).tofile(tmp_path / "x")
    return tmp_path / "x"


def mapped(path, mode, row=0, shape=SHAPE):
    return np.memmap(path, "f4", mode, row * 300 * 4, shape)


def _linked(path):
    os.link(path, path.with_name("link"))
    out = mapped(path.with_name("link"), "r+")
    path.with_name("link").unlink()
    return mapped(path, "r"), out


def _tensors(path):
    torch = pytest.importorskip("torch")
    x = torch.from_file(str(path), shared=True, size=300 * 300).view(SHAPE)
    return x, torch.from_numpy(mapped(path, "r+"))


PAIRS = {
    "twice": lambda path: (mapped(path, "r"), mapped(path, "r+")),
    "small": lambda path: (mapped(path, "r", 0, (60, 60)), mapped(path, "r+", 1, (60, 60))),
    "offsets": lambda path: (mapped(path, "r", 101), mapped(path, "r+", 350)),
    "copy on write": lambda path: (mapped(path, "c"), mapped(path, "r+", 9)),
    "hard link": _linked,
    "views": lambda path: (
        np.asarray(mapped(path, "r", 0, (700, 300)))[390:690],
        np.asarray(memoryview(mapped(path, "r+", 400))),
    ),
    "tensors": _tensors,
}


def _check(call, x, out):
    expected = call(np.asarray(x).copy(), np.empty(out.shape, "f4"))
    assert call(x, out) is out
    assert_same(np.asarray(out), expected)


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("call", CALLS)
def test_two_maps_of_one_file(path, call, pair):
    _check(CALLS[call], *PAIRS[pair](path))


def test_reversed_maps(path):
    _check(LAYER, mapped(path, "r", 350)[::-1], mapped(path, "r+", 100)[::-1, ::-1])


def test_shared_memory_opened_twice(rng):
    first = SharedMemory(create=True, size=300 * 300 * 4)
    second = SharedMemory(first.name)
    first.unlink()
    x, out = (np.ndarray(SHAPE, "f4", block.buf) for block in (first, second))
    x[...] = noise(rng, SHAPE)
    _check(LAYER, x, out)


@pytest.mark.parametrize("call", [fe.conv2d, fe.conv_transpose2d, fe.reference.conv2d])
def test_weights_inside_out(path, rng, call):
    x, weight = noise(rng, (4, 150, 150)), mapped(path, "r", 0, (4, 4, 3, 3))
    bias, out = mapped(path, "r", 1, (4,)), mapped(path, "r+", 0, x.shape)
    expected = call(x, weight.copy(), bias.copy(), padding=1)
    assert_same(np.asarray(call(x, weight, bias, padding=1, out=out)), expected)


@pytest.mark.parametrize("which", [0, 1])
def test_a_weight_gradient_inside_its_inputs(path, rng, which):
    arrays = [noise(rng, (64, 20, 20))] * 2
    arrays[which] = mapped(path, "r", 0, (64, 20, 20))
    out = mapped(path, "r+", 0, (64, 64, 3, 3))
    expected = fe.conv2d_weight_grad(arrays[0], out.shape, arrays[1], padding=1)
    fe.conv2d_weight_grad(arrays[0], out.shape, arrays[1], padding=1, out=out)
    assert_same(np.asarray(out), expected)


def _copies_x(x, out):
    LAYER(x, out)
    tracemalloc.start()
    LAYER(x, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak >= x.nbytes


@pytest.mark.parametrize("lists_mappings", [True, False])
def test_other_files_are_not_copied(path, monkeypatch, lists_mappings):
    if not lists_mappings:
        monkeypatch.setattr(aliasing, "_MAPS", path.with_name("none"))
    assert not _copies_x(mapped(path, "r"), mapped(path.with_name("y"), "w+"))
    assert _copies_x(mapped(path, "r"), mapped(path, "r+"))


@pytest.mark.skipif(not os.path.exists(aliasing._MAPS), reason="needs Linux")
def test_other_parts_of_a_file_and_tensors_are_not_copied(path):
    assert not _copies_x(mapped(path, "r"), mapped(path, "r+", 300))
    torch = pytest.importorskip("torch")
    assert not _copies_x(torch.ones(SHAPE), torch.ones(SHAPE))
