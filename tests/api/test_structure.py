"""Kernels with a structure keep the whole promise of docs/exactness.md."""

import dask.array as da
import numba
import numpy as np
import pytest
import structures
from hypothesis import given
from hypothesis import strategies as st
from structures import SHAPES, bell, binomial, box, image, odd, separable, sparse, symmetric
from structures import structured_calls as calls
from support import VIEWS, assert_same, channels_first, in_layout, noise

import fastequi as fe
from fastequi import Conv2d, conv2d, reference

EACH = [(make, shapes[-1]) for make, shapes in SHAPES.items()]
each_structure = pytest.mark.parametrize(("make", "shape"), EACH, ids=[m.__name__ for m, _ in EACH])


def algorithm(weight, dtype="f4", **options):
    plan = Conv2d(weight, padding="same", **options).plan((600, 600), dtype)
    return repr(plan).partition("algorithm:")[2].partition("\n")[0]


def planar(call, **changes):
    return channels_first(call.run(**changes), call.options["layout"])


@given(calls())
def test_against_the_reference(call):
    y, expected = call.run(), call.expected()
    assert y.dtype == expected.dtype
    scale = abs(call.weight).sum((-1, -2)).max() * max(abs(call.x.astype(float)).max(), 2) + 3
    np.testing.assert_allclose(y, expected, 0, 4 * np.finfo(y.dtype).eps * scale)
    assert_same(call.layer()(call.x), y)


@given(calls(modes=("circular",)), st.integers(-9, 9), st.integers(-9, 9))
def test_shifts_strides_and_layouts(call, down, right):
    y, layout, (rows, columns) = (
        planar(call, stride=1),
        *map(call.options.get, ("layout", "stride")),
    )
    assert_same(planar(call), y[..., ::rows, ::columns])
    other = "NCHW" if layout == "NHWC" else "NHWC"
    call.x = in_layout(np.roll(channels_first(call.x, layout), (down, right), (2, 3)), other)
    call.options["layout"] = other
    assert_same(planar(call, stride=1), np.roll(y, (down, right), (2, 3)))


@given(calls(dtypes=("u1", "i1", "u2", "?")), st.sampled_from(("f4", "f8", "u1", "i2", "i4")))
def test_integers_give_what_their_floats_give(call, dtype):
    y = call.run(dtype=dtype)
    call.x = call.x.astype(call.run().dtype if y.dtype.kind != "f" else dtype)
    assert_same(y, call.run(dtype=dtype))


@each_structure
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_crops_chunks_views_and_threads(rng, make, shape, dtype):
    x, layer = image(rng, (3, 170, 300), dtype), Conv2d(make(rng, shape), 0.5)
    y = layer(x)
    assert_same(layer(x[1:, 5:, 37:]), y[1:, 5:, 37:])
    assert_same(layer(da.from_array(x, (2, 70, 111))).compute(), y)
    for name in ("transposed", "reversed", "byte-swapped"):
        assert_same(layer(VIEWS[name](x)), y)
        assert_same(conv2d(x, VIEWS[name](layer.weight), 0.5), y)
    fe.set_num_threads(1)
    assert_same(layer(x), y)


@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_each_output_channel_is_judged_alone(rng, dtype):
    makers = noise, separable, box, symmetric, sparse, binomial, lambda _, shape: np.zeros(shape)
    weight, bias = np.array([[make(rng, (9, 9))] for make in makers]), noise(rng, (len(makers),))
    x = image(rng, (len(makers), 20, 70), dtype)
    layer = Conv2d(weight, bias, groups=len(makers), activation="tanh")
    alone = [conv2d(*each, activation="tanh") for each in zip(x, weight[:, 0], bias, strict=True)]
    assert_same(layer(x), np.array(alone))

    backwards = conv2d(x[::-1], weight[::-1], bias[::-1], groups=len(makers), activation="tanh")
    assert_same(backwards[::-1], np.array(alone))

    out = np.empty_like(alone)
    numba.njit(lambda plan, x, out: plan(x, out))(layer.plan(x.shape, x.dtype), x, out)
    assert_same(out, np.array(alone))


@pytest.mark.parametrize("side", [7, 71])
def test_conv2d_sees_a_weight_change_in_place(rng, side):
    x, weight, bias = image(rng, (90, 90), "u1"), np.empty((side, side)), np.zeros(())
    for make in (separable, separable, noise, box, box, sparse, separable):
        weight[...] = make(rng, weight.shape)
        for _ in range(2):
            assert_same(conv2d(x, weight, bias), Conv2d(weight, bias)(x))
            bias += 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("side", [5, 15, 33, 101])
def test_gaussians_are_found_however_they_were_made(dtype, side):
    u, v = np.mgrid[:side, :side] - side // 2
    direct = np.exp(-(u * u + v * v) / (2 * (side / 6) ** 2))
    narrow, rounded = bell(side, 1), bell(side).astype(dtype)
    for kernel in direct / direct.sum(), np.outer(narrow, narrow), np.outer(rounded, rounded):
        assert "separable" in algorithm(kernel, dtype)


@pytest.mark.parametrize("make", [separable, box, symmetric, odd])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("cell", [(0, 0), (0, 10), (3, 7), (10, 10)])
def test_a_kernel_that_almost_has_a_structure_keeps_every_weight(rng, make, dtype, cell):
    kernel, impulse = make(rng, (11, 11)).astype(dtype), np.pad(np.ones((1, 1), dtype), 10)
    assert "passes" in algorithm(kernel, dtype)
    kernel[cell] *= 1 + 40 * np.finfo(dtype).eps
    assert_same(conv2d(impulse, kernel, flip=True), kernel)


def test_faint_wings_and_zeros_are_not_rounded_away():
    core, impulse = np.outer(bell(21, 1), bell(21, 1)), np.pad(np.ones((1, 1), "f4"), 20)
    holed = core * (core > 1e-20)
    for kernel in (core + 1e-12).astype("f4"), holed.astype("f4"):
        assert_same(conv2d(impulse, kernel, flip=True), kernel)


def test_integer_kernels_are_factored_into_integers(rng):
    kernel = np.outer([3, 21, 15, 0, 6], [7, -35, 14, 49, 21])
    x = rng.integers(-(2**30), 2**30, (30, 40))
    assert "separable" in algorithm(kernel, "i8")
    assert_same(conv2d(x, kernel), reference.conv2d(x, kernel))
    almost = (kernel * 10_000).astype("f4")
    almost[1, 2] += 1
    assert "separable" not in algorithm(almost)


@pytest.mark.parametrize("result", ["u1", "i1", ">i2", "u2", "i8", "f2"])
@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2"])
def test_integer_extremes(each_algorithm, rng, dtype, result):
    limits = np.iinfo(np.dtype(dtype))
    x = np.kron(rng.choice([limits.min, limits.max, limits.max - 1], (9, 20)), np.ones((4, 4), int))
    x = x.astype(dtype)
    for kernel, bias in [
        ([[64, 64]], 127),  # up to the last signed 16-bit integer,
        ([[64, 64]], 128),
        ([[128, 129]], 0),  # and the last unsigned one
        ([[129, 129]], 0),
        ([[-128, 0.5]], -0.5),
        ([[127 / 256, 130 / 256]], 0),  # where rounding needs a further bit
        (binomial(rng, (5, 5)), 0.25),
        (np.outer([1, 2, 1], [-1, 0, 1]), 0.1),
    ]:
        with np.errstate(over="ignore"):
            expected = reference.conv2d(x, kernel, bias, dtype=result)
        for name, layer in each_algorithm(x, kernel, bias, dtype=result):
            assert np.array_equal(layer(x), expected), (name, kernel, bias)


@each_structure
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_value_reaches_exactly_its_windows(each_algorithm, rng, make, shape, value):
    x, kernel = noise(rng, (90, 130)), make(rng, shape)
    x[45, 60], x[46, 62], x[3, 100] = value, -value, value
    options = {"padding": 1, "padding_mode": ("zeros", "constant"), "fill": value}
    expected = reference.conv2d(x, kernel, **options)
    for _, layer in each_algorithm(x, kernel, **options):
        np.testing.assert_allclose(layer(x), expected, 0, 1e-4)


@each_structure
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_largest_floats_do_not_overflow(rng, make, shape, dtype):
    kernel = make(rng, shape)
    kernel = kernel / abs(kernel).sum() * 0.99
    largest = np.finfo(dtype).max
    signs = np.kron(rng.choice([-1, 1], (3, 3)), np.ones((25, 25))).astype(dtype)
    np.testing.assert_allclose(
        conv2d(signs * largest, kernel) / largest, conv2d(signs, kernel), 0, 1e-5
    )


@pytest.mark.parametrize("make", [separable, box, symmetric])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_subnormals_are_kept_under_whole_weights(rng, make, dtype):
    kernel = {
        separable: np.outer(np.arange(1, 10), np.arange(2, 11)),
        box: np.full((9, 9), 3),
        symmetric: symmetric(rng, (9, 9)).round() + 9,
    }[make]
    steps, least = rng.integers(-9, 9, (20, 20)), np.finfo(dtype).smallest_subnormal
    expected = (reference.conv2d(steps, kernel) * least).astype(dtype)
    assert_same(conv2d((steps * least).astype(dtype), kernel), expected)


@each_structure
def test_a_window_of_zeros_gives_exactly_the_bias(rng, make, shape):
    x = np.pad(noise(rng, (50, 50)) * 1e6, ((0, 60), (0, 60)))
    y = conv2d(x, make(rng, shape), 0.1)
    assert (y[50:] == np.float32(0.1)).all() and (y[:, 50:] == np.float32(0.1)).all()


@pytest.mark.parametrize("dtype", ["f4", "u1", "u2"])
@pytest.mark.parametrize(
    ("window", "stride"), [(3, 1), (7, 2), (9, 1), ((1, 41), 1), (37, 4), (40, 40)]
)
def test_an_average_is_a_box_divided_by_its_area(rng, dtype, window, stride):
    x, ones = image(rng, (2, 3, 90, 150), dtype), np.ones(np.broadcast_to(window, 2), "f4")
    y = fe.avg_pool2d(x, window, stride, padding_mode="circular")
    assert_same(y, fe.avg_pool2d(x.astype("f4"), window, stride, padding_mode="circular"))
    sums = conv2d(x, ones, stride=stride, padding_mode="circular")
    if ones.size >= 25 or dtype != "f4":  # or else a convolution takes the plain order
        assert_same(y, sums / np.float32(ones.size))
    one_window = x[..., : ones.shape[0], : ones.shape[1]]  # which is folded, not filtered
    assert_same(fe.avg_pool2d(one_window, window, 1), fe.avg_pool2d(x, window, 1)[..., :1, :1])
    np.testing.assert_allclose(y, sums / ones.size, 0, 1e-6 * float(x.max()))


def test_blur_pooling_finds_its_kernel_separable():
    assert "separable" in algorithm(structures.binomial(None, (5, 5)), "u1", stride=2)
