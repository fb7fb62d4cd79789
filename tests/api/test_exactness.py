"""Each clause of docs/exactness.md, on data whose sums show any change of order."""

import numpy as np
import pytest
from calls import calls
from hypothesis import given
from hypothesis import strategies as st
from support import MODES, assert_same, channels_first, in_layout, noise

from fastequi import conv2d, set_num_threads

noisy_calls = calls(dtypes=("float32", "float32", "float64", "complex64"), values=noise)
shifts = st.tuples(st.integers(-40, 40), st.integers(-40, 40))
WEIGHT_SHAPES = [(3, 3), (13, 13), (25, 27), (1, 4, 3, 3), (5, 4, 3, 3), (40, 4, 5, 5)]


def _as_nchw(call):
    """Gives x and a function of it, both NCHW whatever the call's own layout."""
    layout = call.options["layout"]

    def convolve(x, **changes):
        y = conv2d(in_layout(x, layout), call.weight, call.bias, **call.options | changes)
        return channels_first(y, layout)

    return channels_first(call.x, layout), convolve


@given(noisy_calls, shifts)
def test_a_circular_shift_moves_the_output(call, shift):
    x, convolve = _as_nchw(call)
    stride = call.options["stride"]
    x = np.tile(x, stride)  # so that the stride divides the size
    circular = {"padding": "same", "padding_mode": "circular", "fill": 0}
    moved = np.roll(x, np.multiply(shift, stride), (2, 3))
    assert_same(convolve(moved, **circular), np.roll(convolve(x, **circular), shift, (2, 3)))


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("weight_shape", WEIGHT_SHAPES, ids=str)
def test_any_mode_is_equivariant_away_from_the_border(rng, weight_shape, mode, activation):
    x, weight = noise(rng, (4, 50, 61)), noise(rng, weight_shape)
    options = {"padding": "same", "padding_mode": mode, "activation": activation}
    y, moved = (conv2d(image, weight, **options) for image in (x, np.roll(x, (3, 5), (1, 2))))
    margin = max(weight_shape[-2:]) // 2
    inside = np.s_[:, margin + 3 : -margin, margin + 5 : -margin]
    assert_same(moved[inside], np.roll(y, (3, 5), (1, 2))[inside])


@given(noisy_calls, st.data())
def test_a_crop_gives_that_part_of_the_result(call, data):
    x, convolve = _as_nchw(call)
    spans = np.subtract(call.weight.shape[-2:], 1) * call.options["dilation"] + 1
    x = np.pad(x, [(0, 0), (0, 0), *((0, span) for span in spans)], "symmetric")
    whole, inputs, outputs = convolve(x, padding=0), [...], [...]
    for size, span, stride in zip(whole.shape[2:], spans, call.options["stride"], strict=True):
        first = data.draw(st.integers(0, size - 1))
        last = data.draw(st.integers(first, size - 1))
        inputs.append(slice(first * stride, last * stride + span))
        outputs.append(slice(first, last + 1))
    assert_same(convolve(x[tuple(inputs)], padding=0), whole[tuple(outputs)])


@given(noisy_calls)
def test_padding_gives_the_bits_of_a_padded_copy(call):
    x, convolve = _as_nchw(call)
    padded = np.pad(x, [(0, 0), (0, 0), (21, 20), (20, 23)])
    zeros = {"padding_mode": "zeros", "fill": 0}
    assert_same(convolve(x, padding=((21, 20), (20, 23)), **zeros), convolve(padded, padding=0))


@given(noisy_calls)
def test_a_stride_keeps_every_sth_output(call):
    x, convolve = _as_nchw(call)
    rows, columns = call.options["stride"]
    assert_same(convolve(x), convolve(x, stride=1)[..., ::rows, ::columns])


@given(noisy_calls)
def test_a_batch_member_gives_its_part_of_the_result(call):
    x, convolve = _as_nchw(call)
    whole = convolve(np.concatenate([x, -x, x[::-1]]))
    assert_same(convolve(x[0]), whole[0])
    assert_same(convolve(x[:1]), whole[-1:])


@pytest.mark.parametrize("channels", [slice(0, 1), slice(3, 10), slice(5, 38)])
def test_an_output_channel_ignores_the_others(rng, channels):
    x, weight = noise(rng, (30, 9, 20)), noise(rng, (70, 30, 3, 3))
    assert_same(conv2d(x, weight[channels]), conv2d(x, weight)[channels])


@given(noisy_calls)
def test_layouts_agree(call):
    x, _ = _as_nchw(call)
    call.x = in_layout(x, "NCHW")
    expected = call.run(layout="NCHW")
    call.x = in_layout(x, "NHWC")
    assert_same(channels_first(call.run(layout="NHWC"), "NHWC"), expected)


@given(noisy_calls)
def test_the_function_the_layer_and_the_plan_agree(call):
    expected, layer = call.run(), call.layer()
    assert_same(layer(call.x), expected)
    assert_same(layer.plan(call.x.shape, call.x.dtype)(call.x, np.empty_like(expected)), expected)


@pytest.mark.parametrize("weight_shape", WEIGHT_SHAPES, ids=str)
def test_thread_counts_agree(rng, weight_shape):
    x, weight = noise(rng, (3, 4, 150, 170)), noise(rng, weight_shape)
    set_num_threads(1)
    expected = conv2d(x, weight, padding="same")
    for count in (2, 3, 16):
        set_num_threads(count)
        assert_same(conv2d(x, weight, padding="same"), expected)


@given(calls(values=noise), st.sampled_from([np.nan, np.inf, -np.inf]), st.data())
def test_a_non_finite_value_reaches_exactly_its_windows(call, value, data):
    call.weight[..., 0, 0] = 0
    clean, x = call.run(), call.x
    where = data.draw(st.integers(0, x.size - 1))
    marks = np.zeros_like(x)
    marks.flat[where], x.flat[where] = 1, value
    y = call.run()
    call.x, call.weight, call.bias = marks, np.ones_like(call.weight), None
    reached = call.expected(fill=0) > 0
    assert_same(~np.isfinite(y), reached)
    assert_same(y[~reached], clean[~reached])


@pytest.mark.parametrize("weight_shape", WEIGHT_SHAPES, ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_weight_meets_the_zero_padding(weight_shape, value):
    weight = np.ones(weight_shape, np.float32)
    weight[..., 0, 0] = value
    y = conv2d(np.ones((4, 7, 7), np.float32), weight, padding="same")
    assert np.isnan(y[:, 0]).all() and np.isnan(y[:, :, 0]).all()


@pytest.mark.parametrize("weight_shape", WEIGHT_SHAPES, ids=str)
def test_a_window_of_zeros_gives_exactly_the_bias(rng, weight_shape):
    x, weight = noise(rng, (4, 80, 90)) * 1e20, noise(rng, weight_shape)
    x[:, 20:60, 30:70] = 0
    bias = noise(rng, (weight_shape[0] if len(weight_shape) == 4 else 4, 1, 1)) * 1e-20
    y = conv2d(x, weight, bias.ravel())
    empty = y[:, 20 : 61 - weight_shape[-2], 30 : 71 - weight_shape[-1]]
    assert_same(empty, np.broadcast_to(bias, empty.shape))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("weight_shape", WEIGHT_SHAPES, ids=str)
def test_subnormals_are_kept(weight_shape, dtype):
    tiny, weight = np.finfo(dtype).smallest_subnormal, np.ones(weight_shape, dtype)
    y = conv2d(np.full((4, 30, 30), tiny), weight)
    assert_same(y, np.full_like(y, tiny * np.prod(weight_shape[-3:])))


@pytest.mark.parametrize("data", ["normal", "positive"])
@pytest.mark.parametrize(
    ("channels", "weight_shape"),
    [
        (1, (1, 1, 3, 3)),
        (1, (1, 1, 15, 15)),
        (1, (1, 1, 31, 31)),
        (3, (32, 3, 7, 7)),
        (32, (32, 1, 7, 7)),
        (16, (32, 16, 3, 3)),
        (64, (32, 64, 3, 3)),
        (512, (32, 512, 3, 3)),
        (256, (32, 256, 1, 1)),
        (2048, (32, 2048, 1, 1)),
        (128, (16, 128, 7, 7)),
    ],
    ids=str,
)
def test_the_float32_error_is_within_twice_pytorchs(rng, channels, weight_shape, data):
    torch = pytest.importorskip("torch")
    size = 80 if channels == 1 else 24
    x, weight = noise(rng, (2, channels, size, size)), noise(rng, weight_shape)
    if data == "positive":
        x, weight = abs(x), abs(weight)
    groups = channels // weight_shape[1]
    theirs, truth = (
        torch.conv2d(*(torch.tensor(a, dtype=dtype) for a in (x, weight)), groups=groups).numpy()
        for dtype in (torch.float32, torch.float64)
    )
    ours = conv2d(x, weight, groups=groups)
    assert np.linalg.norm(ours - truth) <= 2 * np.linalg.norm(theirs - truth)
