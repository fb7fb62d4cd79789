"""Bad input gets an error that names the cause, and nothing is written."""

import numpy as np
import pytest

from fastequi import Conv2d, conv2d, reference, set_num_threads

X, WEIGHT = np.ones((2, 4, 8, 8), np.float32), np.ones((6, 4, 3, 3), np.float32)
OUT_SHAPE = 2, 6, 6, 6


def _by_layer(x, out=None, stream=None, **options):
    return Conv2d(**options)(x, out, stream)


def _strided(shape, strides):
    return np.lib.stride_tricks.as_strided(np.zeros(999, np.float32), shape, strides)


@pytest.fixture(params=[conv2d, _by_layer], ids=["conv2d", "layer"])
def convolve(request):
    return request.param


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones(8)}, ValueError, r"x must have shape .*\(8,\)"),
        ({"x": 3.0}, ValueError, "x must have shape"),
        ({"x": X[:, :3]}, ValueError, "has 3 channels.*needs 4"),
        ({"x": X[:, :, :0]}, ValueError, "x must have at least one"),
        ({"x": [[1, 2], [3]]}, ValueError, "x is not a rectangular array"),
        ({"x": [[[1], [2]], [[3, 4], [5, 6]]]}, ValueError, "x is not a rectangular array: its"),
        ({"x": [[[1.0, 2.0]], [np.ma.ones(2)]]}, TypeError, "x is a masked array"),
        ({"x": X.astype(object)}, TypeError, "x has type object"),
        ({"x": X.astype(np.longdouble)}, TypeError, "x has type"),
        ({"x": X.astype(str)}, TypeError, "x has type"),
        ({"x": X.astype("m8[s]")}, TypeError, "x has type"),
        ({"x": np.ma.masked_less(X, 0)}, TypeError, "x is a masked.*nan_policy='omit'"),
        ({"x": list(np.ma.masked_less(X, 0))}, TypeError, "x is a masked"),
        ({"x": np.ones((40, 50, 3)), "weight": np.ones((3, 3))}, ValueError, "layout='NHWC'"),
        ({"x": np.ones((2, 40, 50, 4))}, ValueError, "layout='NHWC'"),
        ({"weight": np.ones(3)}, ValueError, r"weight must have shape .*\(3,\)"),
        ({"weight": WEIGHT[0]}, ValueError, "weight must have shape"),
        ({"weight": WEIGHT[:0]}, ValueError, "weight must have shape"),
        ({"weight": None}, TypeError, "weight has type object"),
        ({"weight": np.ma.masked_less(WEIGHT, 0)}, TypeError, "weight is a masked"),
        ({"weight": np.ones((6, 4, 9, 3))}, ValueError, "spans 9x3.*padded input, 8x8"),
        ({"dilation": 4}, ValueError, "spans 9x9 with dilation"),
        ({"bias": np.ones(5)}, ValueError, r"bias .*\(6,\).*\(5,\)"),
        ({"bias": np.ones((6, 1, 1))}, ValueError, "bias must be"),
        ({"bias": "same"}, TypeError, "bias has type.*padding='same'"),
        ({"weight": np.ones((4, 1, 3, 3))}, ValueError, "needs 1; groups=4 would fit"),
        ({"weight": np.ones((6, 1, 3, 3))}, ValueError, "needs 1$"),
        ({"groups": 4}, ValueError, "groups=4 must divide"),
        ({"groups": 2}, ValueError, "groups=2 needs 8"),
        ({"groups": 0}, ValueError, "groups must be"),
        ({"groups": 1.0}, TypeError, "groups must be an integer, got 1.0"),
        ({"groups": 2, "weight": np.ones((3, 3))}, ValueError, "groups=2"),
        ({"stride": 0}, ValueError, "stride must be from 1 .* got 0"),
        ({"stride": (1, -1)}, ValueError, "stride .* got -1"),
        ({"stride": 1.5}, TypeError, "stride must be an integer, got 1.5"),
        ({"stride": 1.0}, TypeError, "stride must be an integer"),
        ({"stride": (1.0, 1)}, TypeError, "stride must be an integer"),
        ({"stride": True}, TypeError, "stride must be an integer"),
        ({"stride": (1, 1, 1)}, ValueError, "stride must be one value or a pair"),
        ({"stride": 2**70}, ValueError, "stride must be from"),
        ({"dilation": 0}, ValueError, "dilation must be"),
        ({"padding": -1}, ValueError, "padding must be from 0"),
        ({"padding": 0.0}, TypeError, "padding must be an integer"),
        ({"padding": (1, 1, 1, 1)}, ValueError, "padding must be"),
        ({"padding": "SAME"}, ValueError, "padding must be one of .*'same'.* got 'SAME'"),
        ({"padding_mode": "periodic"}, ValueError, "padding_mode .*'circular'.* got 'periodic'"),
        ({"padding_mode": None}, TypeError, "padding_mode must be"),
        ({"fill": 1}, ValueError, "fill=1 would be unused"),
        ({"fill": np.nan, "padding_mode": "reflect"}, ValueError, "fill=nan would be unused"),
        ({"fill": [1, 2, 3], "padding_mode": "constant"}, ValueError, "fill must be one value or"),
        ({"fill": 10**400, "padding_mode": "constant"}, ValueError, "fill"),
        ({"activation": "swish"}, ValueError, "activation .*'silu'.* got 'swish'"),
        ({"activation": np.tanh}, TypeError, "activation must be"),
        ({"activation": ("relu", 0.1)}, ValueError, "activation must be"),
        ({"activation": ("leaky_relu", "0.1")}, TypeError, "slope"),
        ({"activation": "relu", "bias": 1j}, TypeError, "activation='relu' needs a real"),
        ({"layout": "HWC"}, ValueError, "layout must be one of 'NCHW', 'NHWC'"),
        ({"flip": "yes"}, TypeError, "flip must be"),
        ({"exact": None}, TypeError, "exact must be"),
        ({"dtype": bool}, TypeError, "dtype must be"),
        ({"dtype": "real"}, TypeError, "dtype must be"),
        ({"dtype": "f4", "bias": 1j}, TypeError, "imaginary"),
        ({"dtype": "i4", "bias": 1j}, TypeError, "imaginary"),
        ({"device": "gpu"}, ValueError, "device must be .* got 'gpu'"),
        ({"stream": 1}, ValueError, "stream"),
        ({"out": np.zeros((2, 6, 8, 8), "f4")}, ValueError, r"out .*\(2, 6, 6, 6\).*8, 8\)"),
        ({"out": np.zeros(OUT_SHAPE)}, TypeError, "out .*float32, got float64"),
        ({"out": np.broadcast_to(np.float32(0), OUT_SHAPE)}, ValueError, "out is read-only"),
        ({"out": _strided(OUT_SHAPE, (4, 4, 4, 4))}, ValueError, "out has elements that share"),
        ({"out": np.zeros(OUT_SHAPE).tolist()}, TypeError, "out must be"),
        ({"out": np.ma.zeros(OUT_SHAPE, "f4")}, TypeError, "out is a masked"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments(convolve, changes, error, message):
    good = {"x": X, "weight": WEIGHT, "out": np.empty(OUT_SHAPE, np.float32)}
    for plain in ({}, {"stride": (1, 1)}, {"padding": 0}):
        convolve(**good | plain)  # an equal, valid call in the cache must not excuse a bad one
    good["out"][...] = 0
    arguments = good | changes
    with pytest.raises(error, match=message):
        convolve(**arguments)
    assert not np.any(arguments["out"])


@pytest.mark.parametrize("padding", [10**6, 10**9, 2**40, (0, 2**40)])
@pytest.mark.parametrize("mode", ["zeros", "circular"])
def test_a_result_too_large_to_allocate(convolve, padding, mode):
    with pytest.raises(ValueError, match=r"too large to allocate.*padding"):
        convolve(x=X, weight=WEIGHT, padding=padding, padding_mode=mode)


def test_a_layer_refuses_bad_weights_at_once():
    with pytest.raises(ValueError, match="groups=4"):
        Conv2d(WEIGHT, groups=4)


def test_the_reference_checks_its_arguments_too():
    with pytest.raises(ValueError, match="has 3 channels"):
        reference.conv2d(X[:, :3], WEIGHT)


@pytest.mark.parametrize(
    ("x", "out", "error", "message"),
    [
        (X[:1], None, ValueError, "x must have the planned shape"),
        (X.astype(float), None, TypeError, "x must have the planned type"),
        (X.astype(X.dtype.newbyteorder()), None, TypeError, "x must have the planned type"),
        (X[..., ::-1], None, ValueError, "x must be C-contiguous"),
        (X.tolist(), None, TypeError, "x must be"),
        (np.ma.array(X), None, TypeError, "x is a masked"),
        (X, np.zeros((2, 6, 6, 5), "f4"), ValueError, "out must have the planned shape"),
        (X, np.zeros(OUT_SHAPE, "i4"), TypeError, "out must have the planned type"),
        (X, np.zeros(OUT_SHAPE, "f4", "F"), ValueError, "out must be C-contiguous"),
        (X, np.frombuffer(bytes(1728), "f4").reshape(OUT_SHAPE), ValueError, "read-only"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays_for_a_plan(x, out, error, message):
    out = np.zeros(OUT_SHAPE, np.float32) if out is None else out
    with pytest.raises(error, match=message):
        Conv2d(WEIGHT).plan(X.shape, X.dtype)(x, out)
    assert not out.any()


def test_a_plan_refuses_overlapping_arrays():
    memory = np.ones((15, 8), np.float32)
    with pytest.raises(ValueError, match="overlaps"):
        Conv2d([[2.0]]).plan((8, 8), "f4")(memory[:8], memory[7:])
    assert (memory == 1).all()


@pytest.mark.parametrize("count", [0, -1, 1.5, None])
def test_a_bad_thread_count(count):
    with pytest.raises((TypeError, ValueError), match=f"got {count}"):
        set_num_threads(count)
