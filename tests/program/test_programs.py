"""The one call path: programs of several steps, and the cache of their plans."""

import gc
import weakref

import numpy as np
import programs
import pytest
from support import assert_same, noise

import fastequi
from fastequi.api import calls
from fastequi.api.calls import PLANS, LayerWeights


def test_a_program_of_several_steps(rng):
    arrays = programs.arrays(rng)
    expected, network = programs.step_by_step(*arrays), programs.small_network(None)
    assert_same(network.call(arrays), expected)
    out = np.empty_like(expected)[::-1]
    assert network.call(arrays, out) is out
    assert_same(out, expected)
    assert_same(LayerWeights(*arrays[1:]).bound(network).call(arrays[:1]), expected)


@pytest.fixture
def plannings(monkeypatch):
    planned, dispatch = [], calls.dispatch
    PLANS.clear()
    monkeypatch.setattr(calls, "dispatch", lambda *all: planned.append(1) or dispatch(*all))
    return planned


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: fastequi.conv2d(x, w, stride=[1, 2], padding=[[0, 1], [2, 1]]),
        lambda x, w: fastequi.conv2d(x, w, padding_mode="constant", fill=np.array(0.5)),
        lambda x, w: fastequi.conv_transpose2d(x, w, stride=np.array([2, 2])),
        lambda x, w: fastequi.conv2d_weight_grad(x, [1, 1], x),
        lambda x, w: fastequi.max_pool2d(x, [2, 3]),
        lambda x, w: fastequi.avg_pool2d(x, (np.int64(2), 3)),
        lambda x, w: fastequi.translate(x, (int(abs(w[0, 0]) * 9), 0)),
    ],
)
def test_a_repeated_call_is_planned_once(plannings, rng, call):
    fastequi.avg_pool2d(np.ones((9, 9)), (2, 3))  # equal to one of them, but for its types
    for _ in range(3):
        call(noise(rng, (9, 9)), noise(rng, (3, 3)))
    assert len(plannings) == len(PLANS) == 2


def test_options_that_change_in_place_are_seen():
    x, stride, fill = np.ones((4, 4)), [1, 1], np.array(1.0)
    for size, corner in (4, 9), (2, 14):
        y = fastequi.conv2d(x, np.ones((3, 3)), None, stride, padding_mode="constant", fill=fill)
        assert (y.shape, y[0, 0]) == ((size, size), corner)
        stride[:], fill[...] = (2, 2), 2


def test_a_layers_plans_share_its_packed_weights(rng):
    layer = fastequi.Conv2d(noise(rng, (64, 64, 3, 3)), layout="NHWC", padding_mode="circular")
    first, second = (layer.plan((n, 20, 20, 64), "f4")._executable.kept[-1] for n in (2, 3))
    assert first is second


def test_a_dropped_layer_frees_its_weights_at_once(rng):
    layer, x = fastequi.Conv2d(noise(rng, (4, 4, 3, 3))), noise(rng, (4, 9, 9))
    layer.adjoint(layer(x)), layer(x.tolist())
    packed = weakref.ref(layer.plan(x.shape, x.dtype)._executable.kept[-1])
    gc.disable()
    try:
        del layer
        assert packed() is None
    finally:
        gc.enable()
