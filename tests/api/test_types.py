"""The table of types, and every conversion against NumPy's."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import assert_same, noise, whole_numbers

from fastequi import conv2d, reference

IDENTITY = np.ones((1, 1), np.float32)
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]


def converted(values, dtype=None):
    with np.errstate(all="ignore"):
        return conv2d(values[None], IDENTITY, dtype=dtype)[0]


@pytest.mark.parametrize(
    ("x", "weight", "options", "result"),
    [
        ("f4", "f8", {}, "f4"),
        ("f4", "i8", {}, "f4"),
        ("f8", "f4", {}, "f8"),
        ("f2", "f8", {}, "f2"),
        (bfloat16, "f4", {}, bfloat16),
        ("f4", bfloat16, {}, "f4"),
        (">f4", ">f8", {}, "f4"),
        ("c8", "f8", {}, "c8"),
        ("c16", "c8", {}, "c16"),
        (">c8", "c16", {}, "c8"),
        ("u1", "u1", {}, "f8"),
        ("?", "?", {}, "f8"),
        ("?", "f8", {}, "f4"),
        ("i2", "f8", {}, "f4"),
        ("i4", "f4", {}, "f8"),
        ("f4", "c16", {}, "c8"),
        ("f2", "c8", {}, "c8"),
        ("u1", "c16", {}, "c8"),
        ("i8", "c8", {}, "c16"),
        ("f4", "f4", {"bias": 1j}, "c8"),
        ("u1", "u1", {"bias": 1j}, "c16"),
        ("f4", "f4", {"padding_mode": "constant", "fill": 2 + 1j}, "c8"),
        ("f4", "f4", {"dtype": "f8"}, "f8"),
        ("f8", "f8", {"dtype": np.float32}, "f4"),
        ("f4", "f4", {"dtype": ">f4"}, "f4"),
        ("f4", "f4", {"dtype": complex}, "c16"),
        ("u1", "u1", {"dtype": "i2"}, "i2"),
    ],
    ids=str,
)
def test_the_table_of_types(rng, x, weight, options, result):
    x, weight = whole_numbers(rng, (2, 5, 6), x), whole_numbers(rng, (3, 2, 3, 3), weight)
    y = conv2d(x, weight, **options)
    assert y.dtype == np.dtype(result) and y.flags.c_contiguous
    assert_same(y, reference.conv2d(x, weight, **options))


@pytest.mark.parametrize("stride", [1, [1, 1]])
def test_a_complex_fill_counts_after_an_equal_real_one(stride):
    options = {"stride": stride, "padding_mode": "constant"}
    results = [conv2d(IDENTITY, IDENTITY, fill=fill, **options) for fill in (1, 1 + 0j, 1)]
    assert [y.dtype for y in results] == ["f4", "c8", "f4"]


def test_integer_sums_are_exact_below_2_to_the_53():
    assert int(conv2d([[2**52, 2**51, 1]], [[1, 1, 1]])[0, 0]) == 2**52 + 2**51 + 1


@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_half_types_are_summed_in_float32(rng, half):
    x, weight = noise(rng, (30, 9, 9)).astype(half), noise(rng, (4, 30, 3, 3))
    assert_same(conv2d(x, weight, 0.1), conv2d(x.astype("f4"), weight, 0.1).astype(half))


def test_weights_bias_and_fill_take_the_type_of_the_sum(rng):
    x, weight, bias = (
        noise(rng, (3, 9, 9)),
        noise(rng, (4, 3, 3, 3), float),
        noise(rng, (4,), float),
    )
    y = conv2d(x, weight, bias, padding_mode="constant", fill=0.1)
    rounded = weight.astype("f4"), bias.astype("f4")
    assert_same(y, conv2d(x, *rounded, padding_mode="constant", fill=np.float32(0.1)))


def test_a_floating_dtype_sets_the_precision_of_the_sum(rng):
    x, weight = noise(rng, (3, 9, 9)), noise(rng, (4, 3, 3, 3), float)
    assert_same(conv2d(x, weight, dtype=float), conv2d(x.astype(float), weight))


@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_every_half_value_is_read(half):
    values = np.arange(2**16, dtype=np.uint16).view(half)
    assert_same(converted(values, np.float32), values.astype(np.float32))


@pytest.mark.parametrize("half", [np.float16, bfloat16])
def test_halves_round_to_nearest_even(rng, half):
    with np.errstate(all="ignore"):
        exact = np.arange(2**16, dtype=np.uint16).view(half).astype("f4").astype(float)
        ties = np.append((exact[1:] + exact[:-1]) / 2, 65520).astype("f4")
        near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
        values = np.concatenate([ties, *near, rng.integers(0, 2**32, 10**5, "u4").view("f4")])
        assert_same(converted(values, half).astype("f4"), values.astype(half).astype("f4"))


@pytest.mark.parametrize("dtype", [*INTEGERS, ">i2", ">u4", ">i8"])
def test_integers_are_read(rng, dtype):
    limits = np.iinfo(dtype)
    values = np.frombuffer(bytearray(rng.bytes(800)), dtype)
    values[:2] = limits.min, limits.max
    y = converted(values)
    assert_same(y, values.astype("f4" if limits.bits <= 16 else "f8"))


def test_any_nonzero_byte_is_true():
    assert converted(np.uint8([0, 1, 2, 255]).view(bool)).tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("source", "dtype"), [*(("f4", t) for t in INTEGERS), ("f8", "u1"), ("f8", "i4"), ("f8", "u8")]
)
def test_integer_results_round_half_to_even_and_saturate(source, dtype):
    limits, powers = np.iinfo(dtype), 2.0 ** np.array([0, 1, 7, 8, 15, 16, 31, 32, 63, 64, 100])
    values = np.add.outer(powers, [-1.5, -1, -0.5, -0.25, 0, 0.5]).astype(source).ravel()
    values = np.concatenate([values, np.nextafter(values, 0)])
    values = np.concatenate([values, -values])
    expected = [min(max(round(float(value)), limits.min), limits.max) for value in values]
    assert converted(values, dtype).tolist() == expected
    special = np.array([np.nan, np.inf, -np.inf], source)
    assert converted(special, dtype).tolist() == [0, limits.max, limits.min]


@pytest.mark.parametrize("dtype", [">f2", ">c8", ">i2"])
def test_out_in_the_other_byte_order(rng, dtype):
    x, weight = whole_numbers(rng, (9, 21)), whole_numbers(rng, (3, 3))
    out = conv2d(x, weight, dtype=dtype, out=np.zeros((7, 19), dtype))
    assert np.array_equal(out, reference.conv2d(x, weight))
