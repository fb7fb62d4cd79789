"""A problem's description, with one, two and three spatial axes."""

import numpy as np
import pytest
from scipy import ndimage
from support import assert_same, whole_numbers

from fastequi import reference
from fastequi.problem import gradients
from fastequi.problem.arrays import Spec
from fastequi.problem.convolution import describe
from fastequi.problem.options import layouts, parse_options

each_rank = pytest.mark.parametrize("rank", [1, 2, 3])
FLOAT = np.dtype(float)


@each_rank
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_reference_follows_the_description(rng, rank, channels_last):
    x = whole_numbers(rng, (2, 3, *(9, 7, 8)[:rank]), float)
    weight, stride = whole_numbers(rng, (4, 3, *(3, 5, 1)[:rank]), float), (2, 1, 3)[:rank]
    expected = np.array(
        [
            [
                sum(
                    ndimage.correlate(*pair, mode="wrap")
                    for pair in zip(image, kernels, strict=True)
                )
                for kernels in weight
            ]
            for image in x
        ]
    )[..., *(slice(None, None, step) for step in stride)]
    if channels_last:
        x, expected = np.moveaxis(x, 1, -1), np.moveaxis(expected, 1, -1)
    layout = layouts(rank)[channels_last]
    options = parse_options(stride, padding_mode="circular", layout=layout, rank=rank)
    assert_same(reference._convolve(x, weight, None, options), expected)


@each_rank
def test_the_gradients_undo_the_shapes(rank):
    options = parse_options(2, 1, rank=rank)
    x, weight = Spec((2, 3, *(9, 7, 8)[:rank]), FLOAT), Spec((4, 3, *[3] * rank), FLOAT)
    forward = describe(x, weight, None, options, None)
    assert forward.out_shape == (2, 4, *(5, 4, 4)[:rank]) and forward.taps == 3 * 3**rank
    y = Spec(forward.out_shape, FLOAT)
    back = gradients.transposed(y, weight, None, options, 0, x.shape, None, False)
    assert (back.out_shape, back.slides) == (x.shape, forward.slides)
    assert gradients.weight_gradient(x, weight.shape, y, options, None, False)[1] == weight


def test_messages_name_the_axes():
    options = parse_options(rank=3)
    with pytest.raises(ValueError, match=r"\(N, C, D, H, W\), \(C, D, H, W\) or \(D, H, W\)"):
        describe(Spec((4, 4), FLOAT), Spec((1, 1, 1), FLOAT), None, options, None)
    with pytest.raises(ValueError, match=r"\(O, C/groups, kD, kH, kW\)"):
        describe(Spec((4, 4, 4), FLOAT), Spec((1, 1), FLOAT), None, options, None)
    with pytest.raises(ValueError, match="stride must be one value or a tuple of 3"):
        parse_options((1, 1), rank=3)
