"""`conv_transpose2d`, `layer.adjoint` and `conv2d_weight_grad`."""

import pickle

import numpy as np
import pytest
from calls import calls
from hypothesis import given, settings
from support import INDEX_MODES, assert_same, channels_first, in_layout, noise, whole_numbers

import fastequi
from fastequi import Conv2d, conv2d, conv2d_weight_grad, conv_transpose2d, reference


def dot(a, b):
    return np.sum(a.astype(complex) * b)


def check_identities(x, weight, **options):
    """<conv(x, w), y> = <x, transposed(y, w)> = <w, weight_grad(x, y)>, on whole numbers."""
    rng = np.random.default_rng(1)
    forward = reference.conv2d(x, weight, **options)
    y = whole_numbers(rng, forward.shape, forward.dtype)
    back = conv_transpose2d(y, weight, output_size=x.shape, **options)
    gradient = conv2d_weight_grad(x, weight.shape, y, **options)
    assert (back.shape, gradient.shape) == (x.shape, weight.shape)
    assert back.dtype == gradient.dtype == y.dtype
    # Probes with no zeros, so that every element counts.
    probe = rng.integers(1, 50, x.shape).astype(float)
    assert dot(back, probe) == dot(reference.conv2d(probe, weight, **options | {"fill": 0}), y)
    probe = rng.integers(1, 50, weight.shape).astype(float)
    assert dot(gradient, probe) == dot(reference.conv2d(x * np.float64(1), probe, **options), y)
    return y, back


@given(calls())
def test_adjoint_identity_for_any_geometry(call):
    y, back = check_identities(call.x, call.weight, **call.options)
    assert_same(call.layer().adjoint(y, call.x.shape), back)


@settings(max_examples=15)
@given(calls(dtypes=("complex64",)))
def test_nothing_is_conjugated(call):
    check_identities(call.x, call.weight, **call.options)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 3, 150, 170), (3, 3), {"padding_mode": "reflect"}),
        ((1, 2, 201, 180), (5, 2, 5, 3), {"padding_mode": ("replicate", "circular"), "stride": 2}),
        ((1, 1, 130, 1100), (1, 1, 3, 3), {"padding_mode": ("constant", "symmetric"), "fill": 1}),
        ((9, 20, 40, 41), (20, 1, 3, 3), {"groups": 20, "padding": 1}),
        ((5, 130, 30, 31), (140, 130, 1, 1), {"stride": 2}),
        ((3, 70, 33, 35), (70, 70, 3, 3), {"padding": 1}),
        ((3, 150, 37, 70), (10, 75, 3, 2), {"groups": 2, "padding_mode": "circular", "flip": True}),
        ((2, 64, 45, 47), (3, 64, 3, 3), {"stride": 2, "padding": 1}),
        ((2, 30, 25, 26), (405, 30, 1, 1), {}),
        ((2, 40, 60, 50), (60, 2, 3, 3), {"groups": 20}),
        ((1, 3, 48, 48), (20, 3, 8, 8), {"stride": 8}),
        ((1, 1, 70, 60), (23, 25), {"padding_mode": "symmetric"}),
    ],
)
def test_many_blocks_and_thin_margins(rng, x, weight, options, layout):
    x = in_layout(whole_numbers(rng, x), layout)
    check_identities(x, whole_numbers(rng, weight), layout=layout, **options)


@pytest.mark.parametrize("mode", ["zeros", "circular", "reflect", "replicate"])
@pytest.mark.parametrize(
    ("stride", "dilation", "groups"), [(1, 1, 1), (2, 1, 2), ((3, 2), 2, 1), (2, (1, 3), 6)]
)
def test_against_pytorch(rng, mode, stride, dilation, groups):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Conv2d(6, 18, 3, stride, (2, 1), dilation, groups, padding_mode=mode)
    x = torch.from_numpy(noise(rng, (2, 6, 12, 13))).requires_grad_()
    forward = layer(x)
    y = torch.from_numpy(noise(rng, forward.shape))
    forward.backward(y)
    options = dict(
        stride=stride, padding=(2, 1), dilation=dilation, groups=groups, padding_mode=mode
    )
    with torch.no_grad():
        back = conv_transpose2d(y, layer.weight, output_size=x.shape, **options)
        gradient = conv2d_weight_grad(x, layer.weight.shape, y, **options)
    torch.testing.assert_close(back, x.grad)
    torch.testing.assert_close(gradient, layer.weight.grad, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "arguments", [(), (2, 1, 1), ((3, 2), (0, 2), (2, 0), 2, 2), (1, 0, 2, 1, 3)]
)
def test_positional_arguments_are_pytorchs(rng, arguments):
    torch = pytest.importorskip("torch")
    groups = arguments[3] if len(arguments) > 3 else 1
    shapes = (2, 4, 5, 6), (4, 3, 3, 2), (3 * groups,)
    tensors = [torch.from_numpy(whole_numbers(rng, shape)) for shape in shapes]
    expected = torch.nn.functional.conv_transpose2d(*tensors, *arguments)
    assert torch.equal(conv_transpose2d(*tensors, *arguments), expected)


@pytest.mark.parametrize("mode", INDEX_MODES)
def test_taps_far_out_in_the_padding(rng, mode):
    x, weight = whole_numbers(rng, (5, 4)), whole_numbers(rng, (3, 4))
    for padding in ("same", ((0, 75), (70, 2)), ((38, 37), (24, 46))):
        check_identities(
            x, weight, stride=(1, 2), dilation=(37, 23), padding=padding, padding_mode=mode
        )
    # A buffer for this padding would not fit in memory.
    options = {"dilation": 10**6 + 1, "padding_mode": mode}
    y = whole_numbers(rng, x.shape)
    assert dot(conv_transpose2d(y, weight, **options), x) == dot(conv2d(x, weight, **options), y)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ((40, 3, 4, 4), {"stride": 2, "padding": 1}),
        ((40, 3, 7, 7), {"stride": (4, 3), "padding": 3, "flip": True}),
        ((40, 3, 18, 17), {"stride": (18, 17), "padding": (0, 5)}),
        ((40, 1, 4, 6), {"stride": 3, "dilation": 2, "groups": 2, "padding_mode": "reflect"}),
        ((4, 1, 8, 7), {"stride": (4, 3), "groups": 4, "padding": 2}),
        ((10, 10), {"stride": 5, "padding_mode": "circular"}),
    ],
)
def test_phases_made_together_have_the_bits_of_phases_made_apart(rng, weight, options, layout):
    channels = weight[1] * options.get("groups", 1) if len(weight) == 4 else 2
    x, weight = in_layout(noise(rng, (2, channels, 40, 105)), layout), noise(rng, weight)
    options = options | {"layout": layout}
    y, bias = conv2d(x, weight, **options), noise(rng, channels)
    y.flat[y.size // 2] = np.nan
    # No kernel interleaves into an array with gaps between its values.
    apart = np.empty((*x.shape, 2), x.dtype)[..., 0]
    conv_transpose2d(y, weight, bias, output_size=x.shape, out=apart, **options)
    for stored in (weight, np.asfortranarray(weight), weight.astype(">f4")):
        assert_same(conv_transpose2d(y, stored, bias, output_size=x.shape, **options), apart)


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_phases_made_together_in_other_types(rng, dtype):
    y, weight = whole_numbers(rng, (1, 24, 9, 20), dtype), whole_numbers(rng, (24, 2, 6, 6), dtype)
    expected = np.einsum("ncij,couv->noiujv", y, weight, dtype=np.result_type(y, "f8"))
    assert_same(
        conv_transpose2d(y, weight, stride=6), expected.reshape(1, 2, 54, 120).astype(dtype)
    )


@pytest.mark.parametrize(
    ("y", "weight", "options"),
    [
        ((2, 64, 24, 24), (64, 48, 6, 6), {"stride": 2}),
        ((1, 1, 150, 150), (1, 1, 42, 42), {"stride": 2}),
        ((1, 2, 150, 150), (21, 21), {"padding_mode": "reflect", "flip": True}),
    ],
)
def test_inexact_algorithms_get_their_taps(rng, y, weight, options):
    y, weight = noise(rng, y), noise(rng, weight)
    expected = conv_transpose2d(y, weight, 1.5, **options)
    result = conv_transpose2d(y, weight, 1.5, exact=False, **options)
    np.testing.assert_allclose(result, expected, atol=3e-5 * expected.std())


def test_periodic_adjoint():
    layer = Conv2d([[1, 2, 3]], stride=2, padding=(0, 1), padding_mode="circular")
    assert layer.adjoint([[1, 10]], output_size=(1, 4)).tolist() == [[2, 13, 20, 31]]


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_circular_transpose_is_equivariant_to_the_bit(rng, stride):
    y, weight = noise(rng, (2, 20, 7, 19)), noise(rng, (20, 9, 5, 3))
    options = {"stride": stride, "output_padding": stride - 1, "padding_mode": "circular"}
    result = conv_transpose2d(y, weight, **options)
    moved = conv_transpose2d(np.roll(y, (3, 5), (2, 3)), weight, **options)
    assert_same(moved, np.roll(result, (3 * stride, 5 * stride), (2, 3)))


@pytest.mark.parametrize("weight", [(70, 24, 3, 3), (7, 24, 3, 3), (24, 1, 3, 3), (3, 3)])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_thread_count_changes_no_bit(rng, weight, layout):
    x, weight = in_layout(noise(rng, (5, 24, 66, 70)), layout), noise(rng, weight)
    groups = 24 // weight.shape[1] if weight.ndim == 4 else 1
    options = {"groups": groups, "padding_mode": "reflect", "layout": layout}
    y, results = conv2d(x, weight, **options), []
    for count in (1, 2, 7):
        fastequi.set_num_threads(count)
        results.append(
            (
                conv_transpose2d(y, weight, **options),
                conv2d_weight_grad(x, weight.shape, y, **options),
            )
        )
    for result in results[1:]:
        assert_same(result[0], results[0][0])
        assert_same(result[1], results[0][1])


@pytest.mark.parametrize("trouble", [None, np.nan, 1e30])
def test_large_kernels(rng, trouble):
    x, y = noise(rng, (2, 2, 300, 290)), noise(rng, (2, 2, 276, 268))
    if trouble:
        x[0, 0, 0, 1] = trouble
    gradient = conv2d_weight_grad(x, (2, 2, 25, 23), y, flip=True)[..., ::-1, ::-1]
    for u, v in (0, 0), (0, 2), (24, 22), (7, 13):
        expected = np.einsum("noij,ncij->oc", y.astype(float), x[..., u : u + 276, v : v + 268])
        np.testing.assert_allclose(
            gradient[..., u, v], expected, rtol=1e-5, atol=1e-3 if trouble else 3e-5
        )


def test_long_sums_stay_accurate():
    x = np.full((8, 1, 700, 700), 0.1, np.float32)
    for outputs in (1, 9):
        y = np.broadcast_to(np.float32(1), (8, outputs, 698, 698))
        gradient = conv2d_weight_grad(x, (outputs, 1, 3, 3), y)
        np.testing.assert_allclose(gradient, 8 * 698 * 698 * 0.1, rtol=1e-5)


def test_nan_reaches_only_what_it_touches():
    y = np.ones((9, 9), np.float32)
    y[4, 4] = np.nan
    assert np.isnan(conv_transpose2d(y, np.ones((3, 3)), stride=2)).sum() == 9
    x = np.ones((9, 21), np.float32)
    x[-1, -1] = np.nan
    gradient = conv2d_weight_grad(x, (3, 3), np.ones((7, 19)))
    assert np.argwhere(np.isnan(gradient)).tolist() == [[2, 2]]


@pytest.mark.parametrize("size", [6, 100])
@pytest.mark.parametrize(("kernel", "mode"), [(1, "zeros"), (3, "zeros"), (3, "reflect")])
def test_bias_activation_and_type_come_last(rng, size, kernel, mode):
    y, weight = whole_numbers(rng, (2, 3, size, size)), whole_numbers(rng, (3, 2, kernel, kernel))
    options, bias = {"stride": 2, "padding_mode": mode}, np.float32([5, -1])
    biased = conv_transpose2d(y, weight, **options) + bias[:, None, None]
    assert_same(conv_transpose2d(y, weight, bias, **options), biased)
    assert_same(conv_transpose2d(y, weight, bias, activation="relu", **options), biased.clip(0))
    assert_same(
        conv_transpose2d(y, weight, bias, dtype="u1", **options), biased.clip(0).astype("u1")
    )


def test_adjoint_leaves_out_bias_activation_and_fill(rng):
    y, weight = noise(rng, (4, 5, 6)), noise(rng, (4, 2, 3, 3))
    layer = Conv2d(weight, 3, padding_mode="constant", fill=7, activation="relu", dtype="u1")
    expected = conv_transpose2d(y, weight, padding="same")
    assert_same(layer.adjoint(y), expected)
    assert_same(pickle.loads(pickle.dumps(layer)).adjoint(y), expected)


@pytest.mark.parametrize("mode", ["zeros", *INDEX_MODES[:2]])
def test_arrays_as_users_have_them(rng, mode):
    x, weight = whole_numbers(rng, (2, 12, 9, 8)), whole_numbers(rng, (10, 12, 3, 3))
    options = {"stride": 2, "padding": 1, "padding_mode": mode}
    y = conv2d(x, weight, **options)
    back = conv_transpose2d(y, weight, output_size=x.shape, **options)
    gradient = conv2d_weight_grad(x, weight.shape, y, **options)

    def odd(array):
        return np.asfortranarray(array[..., ::-1].astype(">f4"))[..., ::-1]

    out = odd(np.full_like(x, np.nan))
    assert (
        conv_transpose2d(odd(y), odd(weight), output_size=[9, np.int8(8)], out=out, **options)
        is out
    )
    np.testing.assert_array_equal(out, back)
    out = odd(np.full_like(weight, np.nan))
    assert conv2d_weight_grad(odd(x), list(weight.shape), odd(y), out=out, **options) is out
    np.testing.assert_array_equal(out, gradient)
    assert_same(conv2d_weight_grad(x.astype("i1"), weight.shape, y, **options), gradient)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", [(6, 1, 3, 3), (12, 3, 3, 2), (9, 6, 1, 3)])
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (1, 0, 2, 3), (3, 2, 1, 0), "broadcast"])
def test_weights_in_any_order_of_memory(rng, order, shape, layout):
    weight, x = whole_numbers(rng, shape), in_layout(whole_numbers(rng, (1, 6, 5, 7)), layout)
    if order == "broadcast":
        weight = np.broadcast_to(weight[0, 0], shape)
    else:
        weight = weight.transpose(order).copy().transpose(np.argsort(order))
    for flip in (False, True):
        check_identities(x, weight, groups=6 // shape[1], layout=layout, flip=flip)


def test_real_and_complex_mix(rng):
    x, weight = whole_numbers(rng, (1, 3, 7, 8)), whole_numbers(rng, (9, 3, 3, 3), "complex64")
    check_identities(x, weight, padding_mode="reflect")
    x, y = whole_numbers(rng, x.shape, "complex64"), whole_numbers(rng, (1, 9, 5, 6))
    real, imaginary = (conv2d_weight_grad(part, weight.shape, y) for part in (x.real, x.imag))
    assert_same(conv2d_weight_grad(x, weight.shape, y), real + 1j * imaginary)


def test_lower_ranks_and_an_empty_batch(rng):
    check_identities(whole_numbers(rng, (7, 8)), whole_numbers(rng, (3, 3)), padding_mode="reflect")
    x = whole_numbers(rng, (7, 8, 2))
    y, _ = check_identities(x, whole_numbers(rng, (5, 2, 3, 3)), layout="NHWC")
    assert channels_first(y, "NHWC").shape == (5, 5, 6)
    y, weight = np.ones((0, 4, 6, 6), "f4"), np.ones((4, 3, 3, 3), "f4")
    assert conv_transpose2d(y, weight).shape == (0, 3, 8, 8)
    assert_same(conv2d_weight_grad(np.ones((0, 3, 8, 8), "f4"), weight.shape, y), 0 * weight)


def test_out_may_overlap_the_input(rng):
    y, weight = noise(rng, (40, 50)), noise(rng, (3, 3))
    expected = conv_transpose2d(y, weight, padding_mode="reflect")
    assert_same(conv_transpose2d(y, weight, padding_mode="reflect", out=y), expected)


Y, W = np.ones((4, 5, 5), "f4"), np.ones((4, 2, 3, 3), "f4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: conv_transpose2d(Y[:3], W), ValueError, "y of shape .* 3 channels .* needs 4"),
        (lambda: conv_transpose2d(Y[0, 0], W), ValueError, "y must have shape"),
        (lambda: conv_transpose2d(Y.astype(object), W), TypeError, "y has type object"),
        (lambda: conv_transpose2d(Y, W, np.ones(4)), ValueError, r"bias .* shape \(2,\)"),
        (lambda: conv_transpose2d(Y, W, groups=3), ValueError, "groups=3"),
        (lambda: conv_transpose2d(Y, W, stride=(2.0, 2)), TypeError, "stride"),
        (lambda: conv_transpose2d(Y, W, padding=4), ValueError, "less padding"),
        (
            lambda: conv_transpose2d(Y, W, output_padding=1),
            ValueError,
            "output_padding must be less",
        ),
        (lambda: conv_transpose2d(Y, W, output_size=(7.0, 7)), TypeError, "output_size"),
        (
            lambda: conv_transpose2d(Y, W, None, 2, output_size=13),
            ValueError,
            r"from \(11, 11\) to \(12, 12\)",
        ),
        (lambda: conv_transpose2d(Y, W, None, 2, 0, 1, output_size=11), ValueError, "contradicts"),
        (lambda: conv_transpose2d(Y, W, stride=2**30), ValueError, "too large"),
        (lambda: conv_transpose2d(Y, W, out=Y.copy()), ValueError, r"out must have .* \(2, 7, 7\)"),
        (lambda: conv2d_weight_grad(Y[:2], W, Y), TypeError, "weight_shape must be a tuple"),
        (lambda: conv2d_weight_grad(Y[:2], (4, 2, 0, 3), Y), ValueError, "weight_shape"),
        (lambda: conv2d_weight_grad(Y[:2], W.shape, Y), ValueError, r"grad_output .* \(4, 3, 3\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
