"""The pools, against NumPy and PyTorch."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import fastequi as fe

NUMPY_MODES = {
    "zeros": "constant",
    "circular": "wrap",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
}


def in_layout(function, x, layout, *args, **keywords):
    if layout == "NCHW":
        return function(x, *args, layout=layout, **keywords)
    y = function(np.ascontiguousarray(np.moveaxis(x, 1, -1)), *args, layout=layout, **keywords)
    return np.moveaxis(y, -1, 1)


def windows(x, kernel, stride, padding, mode):
    padded = np.pad(x, ((0, 0), (0, 0), *padding), NUMPY_MODES[mode])
    return sliding_window_view(padded, kernel, (2, 3))[:, :, :: stride[0], :: stride[1]]


@pytest.mark.parametrize("seed", range(60))
def test_local_pools_match_numpy_in_both_layouts(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(6, 12 if seed % 2 else 90, 2)
    x = rng.standard_normal((rng.integers(1, 3), rng.choice([1, 3, 16, 21, 70]), *size), "f4")
    kernel, stride = rng.integers(1, 7, 2).tolist(), rng.integers(1, 6, 2).tolist()
    padding = (rng.integers(0, 4, (2, 2)) * (seed % 3 > 0)).tolist()
    mode = rng.choice(list(NUMPY_MODES))
    cells = windows(x, kernel, stride, padding, mode)
    averages = []
    for layout in ("NCHW", "NHWC"):
        arguments = x, layout, kernel, stride, padding
        largest = in_layout(fe.max_pool2d, *arguments, padding_mode=mode)
        assert_array_equal(largest, cells.max((-1, -2)), strict=True)
        averages.append(in_layout(fe.avg_pool2d, *arguments, padding_mode=mode))
    assert_allclose(averages[0], cells.mean((-1, -2), float), atol=1e-6)
    assert_array_equal(*averages, strict=True)


@pytest.mark.parametrize("arguments", [(2,), (3, 2, 1), ((2, 3), (1, 2), (1, 0)), (5, 1, 2)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_local_pools_match_pytorch(arguments, channels_last):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 5, 13, 18), "f4")) - 5
    x[0, 0, 4, 4], x[1, 2, 0, 0], x[1, 3, 7, 7] = math.nan, math.inf, -math.inf
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    for name in ("max_pool2d", "avg_pool2d"):
        expected = getattr(torch.nn.functional, name)(x, *arguments)
        result = getattr(fe, name)(x, *arguments)
        torch.testing.assert_close(result, expected, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i8", "u8", "f2", ml_dtypes.bfloat16])
def test_maxima_keep_the_type_and_every_digit(dtype):
    rng, dtype = np.random.default_rng(1), np.dtype(dtype)
    if dtype.kind in "iu":
        x = rng.integers(0, 256, 2 * 9 * 40 * dtype.itemsize, "u1").view(dtype).reshape(2, 9, 40)
    else:
        x = (rng.random((2, 9, 40)) < 0.1 if dtype.kind == "b" else -rng.random((2, 9, 40))).astype(
            dtype
        )
    expected = windows(x[None], (3, 3), (2, 2), [(1, 1)] * 2, "replicate").max((-1, -2))[0]
    assert_array_equal(fe.max_pool2d(x, 3, 2, 1), expected, strict=True)
    assert_array_equal(fe.global_max_pool2d(x), x.max((1, 2)), strict=True)


def test_averages_follow_the_table_of_types():
    x = np.full((4, 4), 200, np.uint8)
    assert_array_equal(fe.avg_pool2d(x, 3), np.full((1, 1), 200, "f4"), strict=True)
    assert_array_equal(fe.global_avg_pool2d(x), np.float32(200), strict=True)
    assert_array_equal(fe.avg_pool2d([[1, 2, 3, 5]], (1, 2)), [[1.5, 4.0]], strict=True)
    z = np.array([[1 + 2j, 3 - 4j]], np.complex64)
    assert_array_equal(fe.avg_pool2d(z, (1, 2)), np.array([[2 - 1j]], "c8"), strict=True)
    assert_array_equal(fe.global_avg_pool2d(z), np.complex64(2 - 1j), strict=True)


def test_a_named_mode_takes_part_in_a_max():
    x = [[-1.0, -2.0, -3.0]]
    assert fe.max_pool2d(x, (1, 2), 1, (0, 1)).tolist() == [[-1, -1, -2, -3]]
    assert fe.max_pool2d(x, (1, 2), 1, (0, 1), padding_mode="zeros").tolist() == [[0, -1, -2, 0]]
    assert fe.max_pool2d(x, (1, 2), 1, padding_mode="circular").tolist() == [[-1, -2, -1]]
    assert fe.max_pool2d(x, (1, 2), 1, padding_mode="constant", fill=7).tolist() == [[-1, -2, 7]]


@pytest.mark.parametrize(
    "shape", [(2, 3, 5, 7), (3, 37, 7, 7), (1, 20, 60, 50), (1, 3, 300, 200), (1, 2, 2, 20000)]
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_global_pools_give_the_same_bits_in_any_order(shape, dtype):
    rng = np.random.default_rng(2)
    x = (rng.standard_normal(shape) * np.exp(rng.standard_normal(shape) * 3)).astype(dtype)
    mean, largest = fe.global_avg_pool2d(x), fe.global_max_pool2d(x)
    exact = [[math.fsum(plane.flat) / plane.size for plane in image] for image in x]
    assert_allclose(mean, exact, rtol=2 * np.finfo(dtype).eps)
    assert_array_equal(largest, x.max((2, 3)), strict=True)
    shuffled = rng.permuted(x.reshape(*shape[:2], -1), axis=2).reshape(shape)
    for other in (shuffled, x[..., ::-1, ::-1], x.swapaxes(2, 3)):
        for layout in ("NCHW", "NHWC"):
            assert in_layout(fe.global_avg_pool2d, other, layout).tobytes() == mean.tobytes()
            assert in_layout(fe.global_max_pool2d, other, layout).tobytes() == largest.tobytes()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "shape", [(40, 20, 4, 4), (2, 3, 100, 90), (1, 70, 150, 140), (1, 1, 1200, 1000)]
)
def test_a_mean_that_a_plain_sum_would_round_by_order_keeps_its_bits(shape, layout, rng):
    x = rng.standard_normal(shape, "f4")
    doubtful = x[::2, ::50]
    doubtful[..., 0, :2] = 2**32, -(2**32)  # which cancel, and take the sum's last digits
    mean = in_layout(fe.global_avg_pool2d, x, layout)
    shifted = in_layout(fe.global_avg_pool2d, np.roll(x, (1, 3), (2, 3)), layout)
    assert mean.tobytes() == shifted.tobytes()
    doubtful[..., 0, :2] = 0
    assert_allclose(mean, x.mean((2, 3), float), atol=2**-14)
    assert_allclose(mean[:, 1:50], x[:, 1:50].mean((2, 3), float), rtol=2**-23)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", [(2, 1, 3, 3), (2, 3, 50, 70), (2, 20, 5, 5), (1, 1, 600, 500)])
def test_a_complex_mean_is_the_mean_of_each_part(shape, layout, rng):
    parts = rng.standard_normal((*shape, 2), "f4")
    expected = np.stack([fe.global_avg_pool2d(parts[..., n]) for n in (0, 1)], -1).view("c8")
    mean = in_layout(fe.global_avg_pool2d, parts.view("c8")[..., 0], layout)
    assert_array_equal(mean, expected[..., 0], strict=True)


@pytest.mark.parametrize(
    "values",
    [
        [1.7e308] * 3,
        [5e-324] * 7,
        [-1e-310, 3e-310],
        [0.1] * 1001,
        [1e10, 1, -1e10],
        [0.0, -0.0],
        [-3.0, -4.0],
    ],
)
def test_the_global_average_neither_overflows_nor_drifts(values):
    assert fe.global_avg_pool2d([values]) == pytest.approx(
        float(sum(map(Fraction, values)) / len(values)), rel=3e-16, abs=0
    )


@pytest.mark.parametrize(
    ("values", "mean", "largest"),
    [
        ([1, np.inf], np.inf, np.inf),
        ([-np.inf, 3e38, 3e38], -np.inf, 3e38),
        ([-np.inf, np.inf], np.nan, np.inf),
        ([np.nan, np.inf], np.nan, np.nan),
        ([-np.nan, 1], np.nan, np.nan),
        ([-0.0, 0.0], 0.0, 0.0),
    ],
)
def test_global_pools_of_special_values(values, mean, largest):
    for function, expected in ((fe.global_avg_pool2d, mean), (fe.global_max_pool2d, largest)):
        forward, backward = (function(np.float32([row])) for row in (values, values[::-1]))
        assert_array_equal(forward, np.float32(expected))
        assert forward.tobytes() == backward.tobytes()


def test_ranks_and_empty_batches():
    assert fe.global_avg_pool2d(np.ones((3, 4, 5), "f4")).shape == (3,)
    assert fe.global_avg_pool2d(np.ones((3, 4, 5), "f4"), layout="NHWC").shape == (5,)
    empty = np.ones((0, 3, 8, 8), "f4")
    assert fe.global_max_pool2d(empty).shape == (0, 3)
    assert fe.max_pool2d(empty, 2).shape == fe.blur_pool2d(empty).shape == (0, 3, 4, 4)


@pytest.mark.parametrize(("size", "row"), [(1, [1]), (3, [1, 2, 1]), (4, [1, 3, 3, 1])])
@pytest.mark.parametrize("mode", ["reflect", "zeros"])
def test_blur_pool_is_a_binomial_filter_then_a_subsampling(size, row, mode):
    x = np.random.default_rng(3).standard_normal((2, 3, 11, 14), "f4")
    cells = windows(x, (size, size), (2, 2), [((size - 1) // 2, size // 2)] * 2, mode)
    expected = (cells * np.outer(row, row)).sum((-1, -2)) / sum(row) ** 2
    assert_allclose(fe.blur_pool2d(x, size, padding_mode=mode), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fe.max_pool2d(x, 0), ValueError, "kernel_size must be from 1"),
        (lambda x: fe.max_pool2d(x, (2.0, 2)), TypeError, "kernel_size must be an integer"),
        (lambda x: fe.avg_pool2d(x, 9), ValueError, "larger than the padded input"),
        (lambda x: fe.avg_pool2d(x, 2, fill=1), ValueError, "would be unused"),
        (lambda x: fe.max_pool2d(x, 2, fill=1), ValueError, "would be unused"),
        (lambda x: fe.max_pool2d(x + 1j, 2), TypeError, "no largest"),
        (lambda x: fe.global_max_pool2d(x + 1j), TypeError, "no largest"),
        (lambda x: fe.global_avg_pool2d(x[0]), ValueError, "x must have shape"),
        (lambda x: fe.global_avg_pool2d(x[:0]), ValueError, "at least one"),
        (lambda x: fe.global_max_pool2d(x.astype(object)), TypeError, "supported types"),
        (lambda x: fe.global_avg_pool2d(np.ma.masked_array(x)), TypeError, "masked"),
        (lambda x: fe.global_avg_pool2d(np.ones((40, 40, 3))), ValueError, "layout"),
        (lambda x: fe.blur_pool2d(x, 10**9), ValueError, "kernel_size must be at most"),
        (lambda x: fe.avg_pool2d(x, 2, padding=10**9), ValueError, "too large"),
    ],
)
def test_bad_input(call, error, message):
    x = np.ones((6, 6), "f4")
    fe.max_pool2d(x, (2, 2))  # a cached plan must not let an equal, invalid argument through
    with pytest.raises(error, match=message):
        call(x)
