"""`Conv2d` and its plans as objects: copies, pickles, printing and sharing."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from calls import calls
from hypothesis import given
from support import TESTS, assert_same, noise

import fastequi
from fastequi import Conv2d, conv2d
from fastequi.cpu.engine import threads
from fastequi.kernels.cpu.engine import launch

# What data/layer-*.pickle hold. Every release must open the files of all earlier ones.
STORED = {
    "weight": np.arange(-12, 12, dtype=np.float32).reshape(4, 1, 2, 3),
    "bias": [1, 2, 3, 4],
    "stride": (1, 2),
    "padding": ((1, 0), (2, 3)),
    "dilation": (2, 1),
    "groups": 2,
    "padding_mode": ("constant", "circular"),
    "fill": 5,
    "activation": ("leaky_relu", 0.25),
    "layout": "NHWC",
    "flip": True,
    "dtype": "float64",
    "exact": False,
    "device": "cpu",
}


@pytest.mark.parametrize("release", ["0.1.0"])
def test_a_stored_layer_opens(release):
    layer = pickle.loads((TESTS / "data" / f"layer-{release}.pickle").read_bytes())
    x = np.arange(60, dtype=np.float32).reshape(5, 6, 2) % 7
    assert_same(layer(x), fastequi.reference.conv2d(x, **STORED))
    assert repr(layer) == repr(Conv2d(**STORED))


def test_a_pickle_holds_only_the_arguments():
    layer = Conv2d(**STORED)
    unused = pickle.dumps(layer)
    layer(np.ones((5, 6, 2)))
    assert pickle.dumps(layer) == unused
    assert unused.count(b"fastequi") == 1 and b"fastequi." not in unused


@given(calls(values=noise))
def test_copies_give_the_same_bits(call):
    layer = call.layer()
    expected = layer(call.x)
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert_same(twin(call.x), expected)


def test_a_layer_owns_its_weights(rng):
    x, weight, bias = noise(rng, (3, 8, 8)), noise(rng, (4, 3, 3, 3)), noise(rng, (4,))
    layer, expected = Conv2d(weight, bias), conv2d(x, weight, bias)
    weight[...], bias[...] = 0, 0
    assert_same(layer(x), expected)
    with pytest.raises(ValueError, match="read-only"):
        layer.weight[...] = 0


@pytest.mark.parametrize("name", STORED)
def test_an_argument_cannot_be_changed_afterwards(name):
    layer = Conv2d(np.ones((3, 3)))
    with pytest.raises(AttributeError, match=f"{name} is fixed"):
        setattr(layer, name, STORED[name])
    layer.note = "other attributes are the user's"


def test_one_layer_takes_any_size_and_type(rng):
    weight = noise(rng, (20, 3, 3, 3), float)
    layer = Conv2d(weight, padding=1)
    for size in (1, 7, 64, 7):
        for dtype in ("f4", "f8", "c8"):
            x = noise(rng, (3, size, size), dtype)
            assert_same(layer(x), conv2d(x, weight, padding=1))


def test_a_plan_outlives_its_layer(rng):
    x, weight = noise(rng, (3, 8, 8)), noise(rng, (4, 3, 3, 3))
    plan = Conv2d(weight).plan(x.shape, x.dtype)
    gc.collect()
    expected = conv2d(x, weight)
    out = np.empty(plan.out_shape, plan.out_dtype)
    assert plan(x, out) is out
    assert_same(out, expected)


def test_a_plan_prints_its_decisions():
    fastequi.set_num_threads(1)
    text = str(Conv2d(np.ones((64, 64, 3, 3)), padding=1).plan((1, 64, 56, 56), np.float32))
    lines = {name: value.strip() for name, value in (ln.split(":", 1) for ln in text.splitlines())}
    assert lines["device"].startswith("cpu") and lines["algorithm"] and lines["why"]
    assert lines["threads"].startswith("1") and lines["output"] == "(1, 64, 56, 56) float32"
    assert "rounds by position" in text.partition("declined:")[2]
    assert int(lines["scratch"].split()[0]) > 0


def test_threads_share_a_layer(rng):
    weight = noise(rng, (16, 8, 3, 3))
    layer, inputs = Conv2d(weight), [noise(rng, (8, size, 60)) for size in range(3, 90)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs * 3, pool.map(layer, inputs * 3), strict=True):
            assert_same(y, conv2d(x, weight))


def test_the_thread_count_holds_for_the_whole_process():
    fastequi.set_num_threads(5)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fastequi.get_num_threads).result() == 5


def test_a_job_whose_threads_stall_runs_alone_for_a_while(monkeypatch, rng):
    now, launches = [0.0], []

    def stalled(job, _, team, *arrays):
        launches.append(now[0])
        now[0] += 0.008
        launch.serial()(job, *arrays)
        return True

    x, weight = noise(rng, (500, 500)), noise(rng, (3, 3))
    expected = conv2d(x, weight)
    fastequi.set_num_threads(2)
    monkeypatch.setattr(launch, "parallel", lambda: stalled)
    monkeypatch.setattr(threads, "layer", lambda: "omp")
    monkeypatch.setattr(threads, "_paused_until", 0.0)
    monkeypatch.setattr(threads, "perf_counter", lambda: now[0])
    layer = Conv2d(weight)
    for _ in range(10):
        assert_same(layer(x), expected)
    assert len(launches) == 2
    now[0] += 1
    layer(x)
    assert len(launches) == 3
