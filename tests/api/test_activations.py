"""The fused activations, which use no math library, against SciPy's."""

import numpy as np
import pytest
from scipy import special
from support import ACTIVATIONS, assert_same, noise

from fastequi import conv2d

# In long double where SciPy has it, so that float64 is compared with something finer.
TRUTH = {
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.where(x < 0, x / 100, x),
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x.astype(float)),
}
MOST_ULPS = 4
inf, nan = np.inf, np.nan


def activated(values, activation):
    return conv2d(values[None], [[1]], activation=activation)[0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_accuracy(name, dtype):
    limits = np.finfo(dtype)
    sizes = np.geomspace(float(limits.tiny) * 1000, float(limits.max) / 2, 20_000)
    x = np.concatenate([sizes, -sizes, np.linspace(-12, 12, 100_001)]).astype(dtype)
    truth = TRUTH[name](x.astype(np.longdouble))
    ulps = MOST_ULPS
    if name == "gelu":  # rounding x*x/2 moves the lower tail this much, here and in SciPy
        ulps = 2 * MOST_ULPS + 2 * np.clip(x, -40, 0) ** 2
    tolerance = ulps * limits.eps * np.maximum(abs(truth), limits.tiny * 1000)
    assert (abs(activated(x, name) - truth) <= tolerance).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("relu", [0, 0, inf, nan]),
        ("leaky_relu", [-inf, 0, inf, nan]),
        ("sigmoid", [0, 0.5, 1, nan]),
        ("tanh", [-1, 0, 1, nan]),
        ("silu", [0, 0, inf, nan]),
        ("gelu", [0, 0, inf, nan]),
    ],
)
def test_infinities_zero_and_nan(name, expected, dtype):
    assert_same(activated(np.array([-inf, 0, inf, nan], dtype), name), np.array(expected, dtype))


def test_subnormals_pass_through():
    tiny = np.finfo("f4").smallest_subnormal * np.float32([2, 64])
    for name, gain in (("relu", 1), ("tanh", 1), ("silu", 0.5), ("gelu", 0.5)):
        assert_same(activated(tiny, name), tiny * gain)


@pytest.mark.parametrize("slope", [0, 0.2, 3, -1])
def test_the_slope_of_leaky_relu(slope):
    x = np.float32([-3, 5])
    assert_same(activated(x, ("leaky_relu", slope)), x * np.float32([slope, 1]))


@pytest.mark.parametrize("weight_shape", [(3, 3), (25, 27), (40, 30, 3, 3)], ids=str)
def test_fusing_changes_no_bit(rng, weight_shape):
    x, weight = noise(rng, (30, 28, 29)), noise(rng, weight_shape) / 10
    y = conv2d(x, weight, 0.5)
    assert_same(conv2d(x, weight, 0.5, activation="gelu").ravel(), activated(y.ravel(), "gelu"))


def test_the_activation_comes_before_an_integer_dtype():
    assert conv2d([[-9.0, 0.3, 9.0]], [[1]], activation="sigmoid", dtype="u1").tolist() == [
        [0, 1, 1]
    ]
