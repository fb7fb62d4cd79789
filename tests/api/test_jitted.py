"""`plan(x, out)` inside a user's jitted function."""

import ctypes
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from numba import TypingError, njit, prange
from numba.typed import List

import fastequi
from fastequi import Conv2d
from fastequi.kernels.cpu.engine.launch import Job

KERNEL = np.arange(9).reshape(3, 3) / 37
LAYER = Conv2d(KERNEL, padding_mode="circular")


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture
def plan():
    return LAYER.plan((6, 7), np.float32)


@njit(nogil=True)
def call(plan, x, out):
    return plan(x, out)


@njit(parallel=True)
def each(plans, x, out, short):
    """Image `short` lacks a row."""
    for i in prange(len(x)):
        plans[i % 2](x[i, : x.shape[1] - (i == short)], out=out[i])
    return out.sum()


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (LAYER, noise(6, 7)),
        (LAYER, noise(700, 900)),  # planned as several tasks
        (Conv2d(KERNEL, 2, stride=2, padding=3), np.arange(42, dtype=np.uint8).reshape(6, 7)),
        (Conv2d(noise(16, 3, 3, 3), noise(16), activation="relu"), noise(2, 3, 9, 9)),
        (Conv2d(noise(63, 63), padding_mode="reflect"), noise(300, 300)),  # large enough for an FFT
        (Conv2d(noise(64, 64, 3, 3), exact=False), noise(1, 64, 30, 30)),  # and for Winograd
        (LAYER, noise(0, 3, 9, 9)),
    ],
)
def test_same_bits_as_the_layer(layer, x):
    expected = layer(x)
    out = np.full_like(expected, np.nan)
    assert call(layer.plan(x.shape, x.dtype), x, out) is out
    np.testing.assert_array_equal(out, expected)


def test_one_compilation_serves_every_plan(plan):
    x = noise(6, 7)
    call(plan, x, x.copy())
    compiled = len(call.signatures)
    call(Conv2d(noise(2, 2)).plan((5, 5), np.float32), noise(5, 5), noise(4, 4))
    assert len(call.signatures) == compiled


def test_a_time_loop_on_its_own_arrays(plan):
    @njit
    def evolve(plan, x, steps):
        a, b = x.copy(), np.empty_like(x)
        for _ in range(steps):
            a, b = plan(a, b), a
        return a

    x = expected = noise(6, 7)
    for _ in range(25):
        expected = LAYER(expected)
    np.testing.assert_array_equal(evolve(plan, x, 25), expected)


def test_a_prange_body_with_a_tuple_of_plans(plan):
    other, x = Conv2d(-KERNEL, padding="same"), noise(200, 6, 7)
    out = np.empty_like(x)
    each((plan, other.plan((6, 7), np.float32)), x, out, -1)
    np.testing.assert_array_equal(out[::2], LAYER(x[::2]))
    np.testing.assert_array_equal(out[1::2], other(x[1::2]))


def read_only(array):
    array.flags.writeable = False
    return array


def overlapping():
    memory = noise(11, 7)
    return memory[:6], memory[5:]


@pytest.mark.parametrize(
    "arrays",
    [
        lambda: (noise(7, 6), noise(6, 7)),
        lambda: (noise(6, 7), noise(6, 6)),
        lambda: (noise(6, 7, 1), noise(6, 7)),
        lambda: (np.ones((), np.float32), noise(6, 7)),
        lambda: (noise(6, 7).view(np.int32), noise(6, 7)),
        lambda: (noise(6, 7), np.ones((6, 7))),
        lambda: (noise(6, 7)[::-1], noise(6, 7)),
        lambda: (noise(6, 7), noise(7, 6).T),
        lambda: (noise(6, 7), read_only(noise(6, 7))),
        overlapping,
    ],
)
def test_refusals_are_those_of_python(plan, arrays):
    x, out = arrays()
    before = out.copy()
    with pytest.raises((ValueError, TypeError)) as in_python:
        plan(x, out)
    with pytest.raises(in_python.type) as jitted:
        call(plan, x, out)
    assert str(jitted.value) == str(in_python.value)
    np.testing.assert_array_equal(out, before)


def test_neighbouring_arrays_do_not_overlap(plan):
    pair = noise(2, 6, 7)
    np.testing.assert_array_equal(call(plan, pair[0], pair[1]), LAYER(pair[0]))
    np.testing.assert_array_equal(call(plan, pair[1], pair[0]), LAYER(pair[1]))


@pytest.mark.parametrize("short", [0, 4, 7])  # on the calling thread and on Numba's
def test_a_refusal_in_a_prange_body_is_not_lost(plan, short):
    x = noise(8, 6, 7)
    with pytest.raises(ValueError, match=r"x must have the planned shape \(6, 7\), got \(5, 7\)"):
        each((plan, plan), x, x.copy(), short)
    each((plan, plan), x, x.copy(), -1)  # nor does it linger


def test_a_lack_of_memory_reaches_the_caller(plan):
    starved, x = Conv2d(KERNEL, padding="same").plan((6, 7), np.float32), noise(8, 6, 7)
    pitch = starved._executable.jobs[0] + 8 * Job._fields.index("pitch")
    ctypes.c_int64.from_address(pitch).value = 2**60
    for run in (starved, lambda *arrays: call(starved, *arrays)):
        with pytest.raises(MemoryError, match="scratch"):
            run(x[0], x[1])
    with pytest.raises(MemoryError, match="scratch"):
        each((plan, starved), x, x.copy(), -1)


@pytest.mark.filterwarnings("ignore::numba.NumbaPendingDeprecationWarning")
@pytest.mark.parametrize("container", [list, List])
def test_a_refusal_that_nothing_can_raise_is_printed(plan, container, capfd):
    x = noise(8, 6, 7)
    try:
        each(container([plan, plan]), x, x.copy(), 7)
    except SystemError as error:  # the calling thread took that image
        print(error.__cause__, file=sys.stderr)
    assert "x must have the planned shape" in capfd.readouterr().err


def test_a_caught_refusal_stays_caught(plan):
    @njit
    def fits(plan, x):
        try:
            plan(x, np.empty_like(x))
        except Exception:
            return False
        return True

    assert not fits(plan, noise(3, 3))
    assert fits(plan, noise(6, 7))


def test_a_plan_lives_as_long_as_jitted_code_holds_it():
    plan, x = Conv2d(KERNEL, padding_mode="circular").plan((6, 7), np.float32), noise(6, 7)
    call(plan, x, x.copy())
    kept, alive = List([plan]), weakref.ref(plan)
    del plan
    gc.collect()
    assert kept[0] is alive()
    np.testing.assert_array_equal(call(kept[0], x, x.copy()), LAYER(x))
    del kept
    gc.collect()
    assert alive() is None


def test_what_cannot_compile(plan):
    x = noise(6, 7)
    with pytest.raises(TypingError, match="pass it as an argument"):
        njit(lambda x, out: plan(x, out))(x, x.copy())
    with pytest.raises(TypingError, match="out must be a NumPy array"):
        call(plan, x, None)
    with pytest.raises(TypingError, match=r"plan\(x, out\)"):
        njit(lambda plan, x: plan(x))(plan, x)


CACHED = """
import sys
import numpy as np
from numba import njit, prange
import fastequi

@njit(cache=True, parallel=True)
def each(plan, x, out, short):
    for i in prange(len(x)):
        plan(x[i, : x.shape[1] - (i == short)], out[i])

size = int(sys.argv[1])
x = np.random.default_rng(0).random((4, size, size), np.float32)
layer, out = fastequi.Conv2d(x[0, :3, :3], padding_mode="circular"), np.empty_like(x)
plan = layer.plan(x.shape[1:], x.dtype)
each(plan, x, out, -1)
assert np.array_equal(out, layer(x))
try:
    each(plan, x, out, 3)
except ValueError as error:
    print(len(each.stats.cache_hits), error)
"""


def test_a_cached_function_serves_another_process_and_plan(tmp_path):
    script = tmp_path / "user.py"
    script.write_text(CACHED)
    for hits, (size, layer) in enumerate([(8, "default"), (9, "workqueue")]):
        variables = {
            "PYTHONPATH": str(Path(fastequi.__file__).parents[1]),
            "NUMBA_THREADING_LAYER": layer,
        }
        printed = subprocess.check_output(
            [sys.executable, script, str(size)], env=os.environ | variables, text=True, timeout=120
        )
        assert printed.startswith(f"{hits} x must have the planned shape ({size}, {size})")


@pytest.mark.parametrize(("x_row", "out_row"), [(0, 0), (3, 70), (99, 1), (0, 99)])
def test_two_maps_of_one_file_are_refused(tmp_path, x_row, out_row):
    def mapped(mode, row):
        return np.memmap(tmp_path / "x", "f4", mode, row * 50 * 4, (100, 50))

    values, plan = noise(300, 50), LAYER.plan((100, 50), "f4")
    values.tofile(tmp_path / "x")
    with pytest.raises(ValueError, match="both map one file"):
        call(plan, mapped("r", x_row), mapped("r+", out_row))
    assert np.array_equal(np.fromfile(tmp_path / "x", "f4"), values.ravel())
    y = call(plan, mapped("r", x_row), mapped("r+", x_row + 100))
    assert np.array_equal(y, LAYER(values[x_row:][:100]))


def test_a_layer_is_pointed_to_its_plan():
    x = noise(6, 7)
    with pytest.raises(TypingError, match=r"layer\.plan\(x\.shape"):
        call(LAYER, x, x.copy())
    with pytest.raises(TypingError, match=r"layer\.plan\(x\.shape"):
        njit(lambda x: LAYER(x))(x)
