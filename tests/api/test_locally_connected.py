"""`locally_connected2d`, against a direct sum and against `conv2d`."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_same, channels_first, in_layout, noise, whole_numbers

import fastequi as fe


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("images", "size"), [(0, 7), (1, 7), (19, 9), (2, 60)])
def test_each_pixel_uses_its_own_weights(images, size, layout, rng):
    x = whole_numbers(rng, (images, 3, size, size + 1))
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (2, 2)), "wrap")
    cells = sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::2]
    weight = whole_numbers(rng, (*cells.shape[2:4], 11, 3, 3, 2))
    bias = whole_numbers(rng, weight.shape[:3])
    y = fe.locally_connected2d(
        in_layout(x, layout), weight, bias, (2, 1), (1, 2), padding_mode="circular", layout=layout
    )
    expected = np.einsum("ncijuv,ijocuv->noij", cells, weight) + bias.transpose(2, 0, 1)
    assert_same(channels_first(y, layout), expected)


@pytest.mark.parametrize(
    ("shape", "kernel", "dtype", "fill"),
    [
        ((2, 40, 5, 6), (3, 40, 3, 3), "f4", 0.5),  # several partial sums
        ((2, 4, 6), (2, 2, 24, 24), "f4", 0),  # a large kernel, summed in float64
        ((4, 6), (1, 1, 2, 300), "f4", 0),  # a thin one, cut between columns
        ((1, 2, 4, 6), (2, 2, 3, 3), "c8", 1j),
        ((1, 2, 4, 6), (2, 2, 3, 3), "f4", 1j),
    ],
)
def test_tied_weights_give_the_bits_of_conv2d(shape, kernel, dtype, fill, rng):
    x, weight, bias = (noise(rng, size, dtype) for size in (shape, kernel, kernel[:1]))
    tied = np.broadcast_to(weight, (*shape[-2:], *kernel))
    options = {"padding_mode": "constant", "fill": fill}
    assert_same(
        fe.locally_connected2d(x, tied, bias, **options), fe.conv2d(x, weight, bias, **options)
    )


@pytest.mark.parametrize(
    ("weight", "bias", "message"),
    [
        ((2, 3, 3, 3), None, r"shape \(H', W', O, C, kH, kW\)"),
        ((5, 5, 2, 3, 3, 3), None, r"must have shape \(3, 3, 2, 3, 3, 3\)"),
        ((3, 3, 2, 4, 3, 3), None, "3 channels"),
        ((3, 3, 2, 3, 3, 3), (2, 3, 3), r"\(2,\) or \(3, 3, 2\)"),
    ],
)
def test_bad_shapes(weight, bias, message):
    with pytest.raises(ValueError, match=message):
        fe.locally_connected2d(np.ones((3, 5, 5)), np.ones(weight), bias and np.ones(bias))
