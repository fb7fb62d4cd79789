"""Kinds of fault that users have reported in other libraries, each with its right value."""

import os

import numpy as np
import pytest
from support import INDEX_MODES, assert_same, noise, whole_numbers

from fastequi import Conv2d, conv2d, reference

ONES = [1, 1, 1]


def _by_layer(x, weight, out=None, **options):
    return Conv2d(weight, **options)(x, out)


@pytest.fixture(params=[conv2d, _by_layer, reference.conv2d], ids=["conv2d", "layer", "reference"])
def convolve(request):
    return request.param


@pytest.mark.parametrize(
    ("row", "kernel", "options", "expected"),
    [
        ([1, 2, 3, 4, 5, 6], ONES, {"padding": "same", "stride": 2}, [3, 9, 15]),
        ([1, 2, 3, 4], ONES, {"padding": "same"}, [3, 6, 9, 7]),
        ([1, 2, 3, 4], ONES, {"padding_mode": "circular"}, [7, 6, 9, 8]),
        ([1, 2, 3, 4], ONES, {"padding_mode": "wrap"}, [7, 6, 9, 8]),
        ([1, 2, 3, 4], ONES, {"padding_mode": "reflect"}, [5, 6, 9, 10]),
        ([1, 2, 3, 4], ONES, {"padding_mode": "mirror"}, [5, 6, 9, 10]),
        ([1, 2, 3, 4], ONES, {"padding_mode": "replicate"}, [4, 6, 9, 11]),
        ([1, 2, 3, 4], ONES, {"padding_mode": "edge"}, [4, 6, 9, 11]),
        ([1, 2, 3, 4], ONES, {"padding_mode": "nearest"}, [4, 6, 9, 11]),
        ([1, 2, 3, 4], ONES, {"padding_mode": "constant", "fill": 10}, [13, 6, 9, 17]),
        ([1, 2, 3, 4], ONES, {"padding_mode": "circular", "padding": 0}, [6, 9]),
        ([1, 2, 3, 4], ONES, {"padding": "full"}, [1, 3, 6, 9, 7, 4]),
        ([1, 2, 3, 4], ONES, {}, [6, 9]),
        ([1, 2, 3], [1, 10, 100], {"dilation": 4, "padding_mode": "circular"}, [213, 321, 132]),
        ([1, 2, 3, 4], [1, 0, 0, 0, 0], {"padding_mode": "reflect"}, [3, 2, 1, 2]),
        ([1, 2, 3, 4], [1, 0, 0, 0, 0], {"padding_mode": "symmetric"}, [2, 1, 1, 2]),
        ([1, 2, 3], ONES, {"padding": (0, (2, 0))}, [1, 3, 6]),
        ([1, 2, 3], ONES, {"padding": (0, (2, 0)), "padding_mode": "circular"}, [6, 6, 6]),
        ([1, 2, 3, 4], [1, 10], {"padding": "same"}, [21, 32, 43, 4]),
        ([1, 2, 3, 4], [1, 10], {"padding": "same", "flip": True}, [1, 12, 23, 34]),
        ([1, 2, 3], [0.5], {}, [0.5, 1, 1.5]),
        (np.uint8([200, 3, 5]), [1.5], {"dtype": np.uint8}, [255, 4, 8]),
        ([1 + 2j], [3 + 4j], {}, [-5 + 10j]),
    ],
    ids=str,
)
def test_one_row(convolve, row, kernel, options, expected):
    assert convolve([row], [kernel], **options).tolist() == [expected]


def test_a_cylinder(convolve):
    x, modes = np.arange(1, 10).reshape(3, 3), ("zeros", "circular")
    assert convolve(x, np.ones((3, 3)), padding_mode=modes).tolist() == [
        [total] * 3 for total in (21, 45, 39)
    ]


@pytest.mark.parametrize(
    ("modes", "corner"), [(("constant", "zeros"), 0), (("zeros", "constant"), 9)]
)
def test_rows_are_padded_first(convolve, modes, corner):
    assert convolve([[1]], [[1]], padding=1, padding_mode=modes, fill=9)[0, 0] == corner


@pytest.mark.parametrize("mode", ["zeros", *INDEX_MODES])
def test_a_one_pixel_image(convolve, mode):
    y = convolve([[2]], np.ones((5, 5)), padding="same", padding_mode=mode)
    assert y.tolist() == [[2 if mode == "zeros" else 50]]


def test_an_empty_batch(convolve):
    weight = np.ones((4, 3, 3, 3))
    assert convolve(np.ones((0, 3, 8, 8)), weight).shape == (0, 4, 6, 6)
    assert convolve(np.ones((0, 8, 8, 3)), weight, layout="NHWC").shape == (0, 6, 6, 4)


def test_the_batch_size_does_not_change_a_sample(rng):
    x, weight = noise(rng, (17, 4, 8, 6)), noise(rng, (3, 4, 3, 3))
    assert_same(conv2d(x, weight), np.stack([conv2d(sample, weight) for sample in x]))


def test_a_crop_equals_the_whole(rng):
    x, weight = noise(rng, (1, 1, 40, 50)), noise(rng, (4, 1, 13, 11))
    assert_same(conv2d(x[..., 3:], weight), conv2d(x, weight)[..., 3:])


@pytest.mark.parametrize("exact", [True, False])
def test_no_hidden_low_precision(convolve, exact):
    x = np.full((1, 64, 20, 20), 1 + 2**-20, np.float32)
    assert_same(convolve(x, np.eye(64).reshape(64, 64, 1, 1), exact=exact), x)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("size", [3, 13, 31])
def test_one_nan_does_not_ruin_the_image(size, exact):
    x = np.ones((64, 64), np.float32)
    x[32, 32] = np.nan
    assert np.isnan(conv2d(x, np.ones((size, size)), padding="same", exact=exact)).sum() == size**2


@pytest.mark.parametrize("weight_shape", [(3, 3), (2, 40, 3, 3), (40, 40, 3, 3)])
def test_stale_output_does_not_leak_in(convolve, rng, weight_shape):
    x, weight = whole_numbers(rng, (40, 6, 6)), whole_numbers(rng, weight_shape)
    expected = reference.conv2d(x, weight, padding=5)
    assert_same(convolve(x, weight, padding=5, out=np.full_like(expected, np.nan)), expected)


def test_small_integers_do_not_wrap(convolve):
    assert_same(convolve(np.full((3, 3), 200, "u1"), np.ones((3, 3), "u1")), np.array([[1800.0]]))


def test_broadcast_views(convolve, rng):
    x = np.broadcast_to(noise(rng, (1, 1, 1, 20)), (2, 3, 9, 20))
    weight = np.broadcast_to(noise(rng, (4, 1, 3, 1)), (4, 3, 3, 3))
    assert_same(convolve(x, weight), convolve(x.copy(), weight.copy()))


def test_memory_mapped_files(convolve, rng, tmp_path):
    x, weight = whole_numbers(rng, (30, 40), ">i2"), whole_numbers(rng, (3, 3))
    x.tofile(tmp_path / "x")
    out = np.memmap(tmp_path / "y", ">f4", "w+", shape=(28, 38))
    assert convolve(np.memmap(tmp_path / "x", ">i2", "r", shape=x.shape), weight, out=out) is out
    out.flush()
    assert np.array_equal(np.fromfile(tmp_path / "y", ">f4"), reference.conv2d(x, weight).ravel())


def test_writing_over_the_input(convolve):
    x = np.array([[1.0, 2, 3, 4]])
    assert convolve(x, [ONES], padding="same", out=x) is x
    assert x.tolist() == [[3, 6, 9, 7]]


def test_writing_over_the_weight_and_the_bias(rng):
    x, weight = whole_numbers(rng, (1, 1, 61, 61)), whole_numbers(rng, (1, 1, 31, 31))
    expected = reference.conv2d(x, weight, weight[0, 0, 0, :1])
    assert_same(conv2d(x, weight, weight[0, 0, 0, :1], out=weight), expected)


def test_weights_changed_in_place_are_read_again(rng):
    x, weight, bias = (whole_numbers(rng, shape) for shape in ((3, 8, 8), (20, 3, 3, 3), (20,)))
    before = conv2d(x, weight, bias)
    weight *= 2
    bias *= 2
    assert_same(conv2d(x, weight, bias), 2 * before)


@pytest.mark.parametrize(
    "two", [np.int64(2), np.uint8(2), [2, 2], np.array([2, 2]), (np.int32(2), 2), np.array(2)]
)
def test_numpy_integers_and_lists_count(convolve, rng, two):
    x, weight = whole_numbers(rng, (300, 9)), whole_numbers(rng, (3, 3))
    expected = reference.conv2d(x, weight, None, 2, 2, 2)
    assert_same(convolve(x, weight, stride=two, padding=two, dilation=two), expected)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "layout", "expected"),
    [
        ((8, 9), (3, 3), None, (6, 7)),
        ((8, 9), (3, 3), "NHWC", (6, 7)),
        ((8, 9), (1, 1, 3, 3), None, (1, 6, 7)),
        ((8, 9), (5, 1, 3, 3), "NHWC", (6, 7, 5)),
        ((40, 50, 3), (3, 3), "NHWC", (38, 48, 3)),
        ((40, 50, 3), (3, 3), "NCHW", (40, 48, 1)),
        ((40, 50, 3), (2, 40, 3, 3), None, (2, 48, 1)),  # the weight confirms the channel axis
        ((40, 50, 17), (3, 3), None, (40, 48, 15)),
        ((6, 50, 3), (3, 3), None, (6, 48, 1)),
    ],
)
def test_the_shape_of_the_result(convolve, x_shape, weight_shape, layout, expected):
    assert convolve(np.ones(x_shape), np.ones(weight_shape), layout=layout).shape == expected


@pytest.mark.skipif(not os.environ.get("FASTEQUI_TEST_HUGE"), reason="set FASTEQUI_TEST_HUGE=1")
@pytest.mark.parametrize("shape", [(46500, 46500), (3, 2**30), (2**13 + 1, 1, 512, 512)])
def test_more_than_2_to_the_31_elements(shape):
    x, kernel = np.zeros(shape, np.uint8), np.arange(1, 10, dtype=np.float32).reshape(3, 3)
    x.reshape(-1, shape[-1])[-2, -2] = 1
    y = conv2d(x, kernel, padding="same", dtype=np.uint8).reshape(-1, shape[-1])
    assert np.array_equal(y[-3:, -3:], kernel[::-1, ::-1])
    assert np.count_nonzero(y) == 9
