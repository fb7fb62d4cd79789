"""Signals, volumes, stacks, and a border for each side."""

import pickle

import dask.array as da
import numba
import numpy as np
import pytest
from calls import ranked_calls
from hypothesis import given
from hypothesis import strategies as st
from support import VIEWS, assert_same, noise, whole_numbers

import fastequi as fe


@given(ranked_calls(dtypes=("f4", "f4", "f8", "u1", "c8")), st.sampled_from(list(VIEWS)))
def test_against_the_reference(call, view):
    expected = call.expected()
    call.x, call.weight = VIEWS[view](call.x), VIEWS[view](call.weight)
    assert_same(call.run(), expected)
    assert_same(pickle.loads(pickle.dumps(call.layer()))(call.x), expected)
    out = VIEWS["transposed"](np.empty_like(expected))
    assert_same(call.run(out=out), expected)


@given(ranked_calls(values=noise), st.data())
def test_chunks_give_the_same_bits(call, data):
    chunks = [data.draw(st.integers(max(1, size // 2), size)) for size in call.x.shape]
    expected, call.x = call.run(), da.from_array(call.x, chunks)
    assert_same(call.run().compute(scheduler="sync"), expected)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("rank", "x", "weight", "options"),
    [
        (1, (2, 16, 300), (24, 16, 3), {}),
        (1, (3, 19, 100), (19, 1, 31), {"groups": 19}),
        (1, (5, 2000), (45,), {}),
        (1, (9000,), (601,), {}),
        (3, (2, 16, 5, 9, 12), (32, 16, 3, 3, 3), {}),
        (3, (1, 6, 9, 12, 19), (19, 1, 3, 3, 3), {"groups": 19, "layout": "NDHWC"}),
        (3, (1, 6, 9, 12, 20), (24, 10, 2, 3, 1), {"groups": 2, "layout": "NDHWC", "stride": 2}),
        (3, (2, 37, 5, 6, 7), (37, 1, 7, 5, 5), {"groups": 37, "padding_mode": "zeros", "fill": 0}),
        (3, (1, 4, 9, 30, 3), (3, 3, 3), {"layout": "NDHWC", "stride": 2}),
        (
            3,
            (19, 3, 5, 6),
            (19, 1, 1, 19, 21),
            {"groups": 19, "padding_mode": "wrap", "fill": 0, "stride": 2},
        ),
        (3, (7, 40, 50), (3, 19, 21), {}),
        (3, (7, 40, 50), (1, 5, 5), {"padding": 2}),
    ],
    ids=str,
)
def test_each_algorithm(each_algorithm, rng, rank, x, weight, options, exact):
    x, weight = whole_numbers(rng, x), whole_numbers(rng, weight)
    options = {"padding": "same", "padding_mode": "constant", "fill": 2, "exact": exact} | options
    expected = getattr(fe.reference, f"conv{rank}d")(x, weight, 1, **options)
    for name, layer in each_algorithm(x, weight, 1, rank=rank, **options):
        np.testing.assert_allclose(layer(x), expected, 0, 0 if exact else 0.02, err_msg=name)


@pytest.mark.parametrize("layout", [None, "last"])
@pytest.mark.parametrize(
    ("rank", "kernel"), [(1, (5,)), (1, (500,)), (3, (3, 2, 5)), (3, (2, 17, 25))], ids=str
)
def test_a_circular_shift_moves_the_output_along_every_axis(rng, rank, kernel, layout):
    size, shift = ((700,), (123,)) if rank == 1 else ((6, 20, 30), (2, -7, 11))
    x, axes = noise(rng, (2, 3, *size)), tuple(range(2, 2 + rank))
    layer = getattr(fe, f"Conv{rank}d")
    weight, options = (
        noise(rng, (4, 3, *kernel)),
        {"padding_mode": "circular", "activation": "gelu"},
    )
    expected = np.roll(layer(weight, **options)(x), shift, axes)
    x = np.roll(x, shift, axes)
    if layout:
        x, expected = (np.ascontiguousarray(np.moveaxis(a, 1, -1)) for a in (x, expected))
    assert_same(
        layer(weight, layout=layout and ("NLC", "", "NDHWC")[rank - 1], **options)(x), expected
    )


def test_a_signal_is_summed_as_a_row_whatever_its_batch(rng):
    x, kernel = noise(rng, (3, 4, 200)), np.full(41, 1 / 41)
    y = fe.conv1d(x, kernel)
    assert_same(y, fe.conv2d(x[:, :, None], kernel[None])[:, :, 0])
    assert_same(y[1], fe.conv1d(x[1], kernel))
    assert_same(y[1, 2], fe.conv1d(x[1, 2], kernel))


@pytest.mark.parametrize("rank", [1, 3])
def test_pytorch_agrees(rng, rank):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(whole_numbers(rng, (2, 4, *(9, 7, 8)[:rank])))
    weight = torch.from_numpy(whole_numbers(rng, (6, 2, *(3, 2, 3)[:rank])))
    if rank == 3:
        x, weight = (a.contiguous(memory_format=torch.channels_last_3d) for a in (x, weight))
    arguments = x, weight, torch.arange(6.0), 2, 1, (2, 1, 1)[:rank], 2
    ours, theirs = (getattr(m, f"conv{rank}d")(*arguments) for m in (fe, torch.nn.functional))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rank", "shape"), [(1, (2, 3, 30)), (3, (2, 3, 4, 5, 6)), (2, (2, 2, 3, 5, 6))]
)
def test_a_plan_runs_in_jitted_code(rng, rank, shape):
    x = noise(rng, shape)
    layer = getattr(fe, f"Conv{rank}d")(noise(rng, (2, 3, *[3] * rank)), padding="same")
    plan, expected = layer.plan(x.shape, x.dtype), layer(x)
    out, run = np.empty_like(expected), numba.njit(lambda plan, x, out: plan(x, out))
    assert_same(run(plan, x, out), expected)
    assert "algorithm" in repr(plan)
    with pytest.raises(ValueError, match="planned shape"):
        run(plan, x[..., :-1].copy(), out)


def test_a_hot_wall_an_insulated_wall_and_a_ring():
    y = fe.conv2d(
        [[2.0, 3.0], [4.0, 5.0]],
        [[1.0]],
        padding=1,
        padding_mode=(("constant", "replicate"), "circular"),
        fill=((1, 0), 0),
    )
    assert y.tolist() == [[1, 1, 1, 1], [3, 2, 3, 2], [5, 4, 5, 4], [5, 4, 5, 4]]


def test_later_axes_fill_the_corners():
    y = fe.conv3d(
        [[[9.0]]], [[[1.0]]], padding=1, padding_mode="constant", fill=((1, 2), 3, (4, 5))
    )
    assert y[:, 1, 1].tolist() == [1, 9, 2] and y[0].tolist() == [[4, 3, 5], [4, 1, 5], [4, 3, 5]]


@pytest.mark.parametrize("shape", [(0, 2, 3, 4, 5), (3, 0, 2, 3, 4, 5)])
def test_empty_batches(shape):
    for rank in (1, 2, 3):
        y = getattr(fe, f"conv{rank}d")(
            np.ones(shape), np.ones([1] * rank), layout=None if rank != 2 else "NCHW"
        )
        assert y.shape == shape


def test_scratch_does_not_grow_with_the_volume():
    layer = fe.Conv3d(np.arange(125.0).reshape(5, 5, 5))
    work = layer.plan((2000, 2000, 2000), "f4")._executable.launches[0].work
    assert work.scratch_bytes < 4 << 20


@pytest.mark.parametrize(
    ("function", "x", "weight", "options", "message"),
    [
        (fe.conv1d, (9,), (3, 3), {}, r"weight must have shape \(O, C/groups, kL\) or \(kL\)"),
        (fe.conv3d, (9, 9, 9), (3, 3), {}, r"or \(kD, kH, kW\)"),
        (fe.conv3d, (9, 9), (3, 3, 3), {}, r"x must have shape \(N, C, D, H, W\)"),
        (fe.conv3d, (9, 9, 9), (3, 3, 3), {"stride": (1, 2)}, "a tuple of 3"),
        (fe.conv1d, (9,), (3,), {"layout": "NHWC"}, "'NCL', 'NLC'"),
        (
            fe.conv1d,
            (9,),
            (3,),
            {"padding_mode": ("zeros", "reflect")},
            "two sides of the one axis",
        ),
        (fe.conv1d, (9,), (3,), {"padding_mode": (("wrap", "edge"),)}, "for that whole axis"),
        (
            fe.conv2d,
            (9, 9),
            (3, 3),
            {"padding_mode": ("constant", "edge"), "fill": (1, 2)},
            "unused",
        ),
    ],
)
def test_bad_input(function, x, weight, options, message):
    out = np.zeros(x)
    with pytest.raises(ValueError, match=message):
        function(np.ones(x), np.ones(weight), out=out, **options)
    assert not out.any()


def test_pools_say_that_they_take_no_sides():
    with pytest.raises(ValueError, match="one padding_mode for each axis"):
        fe.max_pool2d(np.ones((9, 9)), 3, padding_mode=(("reflect", "edge"), "edge"))


@pytest.mark.parametrize("stride", [1, 2])
def test_the_gradients_take_a_border_for_each_side(rng, stride):
    modes = ("constant", "reflect"), ("replicate", "symmetric")
    options = {"stride": stride, "padding": 3, "padding_mode": modes}
    x, weight = whole_numbers(rng, (2, 3, 9, 40)), whole_numbers(rng, (4, 3, 3, 3))
    y = fe.conv2d(x, weight, **options)
    grad = whole_numbers(rng, y.shape)
    back = fe.conv_transpose2d(grad, weight, output_size=x.shape, **options)
    assert np.vdot(y, grad) == np.vdot(x, back)
    options["fill"] = (2, 0), 0
    by_weight = fe.conv2d_weight_grad(x, weight.shape, grad, **options)
    assert np.vdot(fe.conv2d(x, weight, **options), grad) == np.vdot(weight, by_weight)


def _dot(a, b):
    return (a.astype(complex) * b).sum()


@given(ranked_calls(dtypes=("f4", "f8", "c8")))
def test_the_gradients_are_the_adjoints(call):
    rng, call.bias = np.random.default_rng(0), None
    y = whole_numbers(rng, call.run().shape, call.x.dtype)
    back = call.transposed(y)
    assert back.shape == call.x.shape
    assert _dot(call.run(fill=0), y) == _dot(call.x, back)
    assert_same(call.layer().adjoint(y, call.x.shape), back)
    out = VIEWS["transposed"](np.empty_like(back))
    assert_same(call.transposed(VIEWS["spaced"](y), out=out), back)
    by_weight = call.weight_gradient(y)
    call.weight = whole_numbers(rng, call.weight.shape, call.x.dtype)
    assert _dot(call.run(), y) == _dot(call.weight, by_weight)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("stride", [1, 2, 4])
@pytest.mark.parametrize("rank", [1, 3])
def test_a_transposes_bias_and_activation_come_last(rng, rank, stride, mode):
    y, weight = whole_numbers(rng, (2, 4, *[3] * rank)), whole_numbers(rng, (4, 3, *[3] * rank))
    transpose, bias = getattr(fe, f"conv_transpose{rank}d"), np.arange(6, dtype="f4")
    options = {"stride": stride, "padding": 1, "groups": 2, "padding_mode": mode}
    expected = np.maximum(transpose(y, weight, **options) + bias.reshape(-1, *[1] * rank), 0)
    assert_same(transpose(y, weight, bias, activation="relu", **options), expected)


def test_a_transposed_volume_moves_with_a_circular_shift(rng):
    y, weight = noise(rng, (1, 5, 4, 5, 6)), noise(rng, (5, 3, 3, 4, 3))
    first, second = (
        fe.conv_transpose3d(
            each, weight, stride=2, padding_mode="circular", output_size=(8, 10, 12)
        )
        for each in (y, np.roll(y, (1, 2, 3), (2, 3, 4)))
    )
    assert_same(np.roll(first, (2, 4, 6), (2, 3, 4)), second)


def test_a_weights_gradient_names_leading_axes_that_it_cannot_join():
    x, grad = np.ones((3, 2, 1, 9)), np.ones((3, 2, 1, 7))
    with pytest.raises(ValueError, match="contiguous copy"):
        fe.conv1d_weight_grad(x.swapaxes(0, 1), (3,), grad.swapaxes(0, 1))
    with pytest.raises(ValueError, match="x's leading axes"):
        fe.conv1d_weight_grad(x, (3,), grad.reshape(2, 3, 1, 7))
