"""The theory of docs/equivariance.md, one property to a test."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ACTIVATIONS, assert_same, noise

import fastequi as fe

generators = st.integers(0, 2**32).map(np.random.default_rng)
shifts = st.tuples(st.integers(-40, 40), st.integers(-40, 40))
few = settings(max_examples=15)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def circular(weight, *arguments, **keywords):
    return fe.Conv2d(weight, *arguments, padding_mode="circular", **keywords)


@given(generators, st.integers(1, 20), pairs(1, 30), pairs(1, 6), shifts)
def test_shifting_the_input_shifts_the_output(rng, channels, size, kernel, shift):
    x, f = (
        noise(rng, (channels, *size)),
        circular(noise(rng, (16, channels, *kernel)), layout="NCHW"),
    )
    shifted = fe.translate(x, shift, layout="NCHW")
    assert_same(f(shifted), fe.translate(f(x), shift, layout="NCHW"))


@few
@given(generators, st.integers(2, 4), pairs(3, 8), shifts)
def test_a_stride_keeps_only_its_multiples(rng, stride, size, shift):
    x = noise(rng, (3, *np.multiply(size, stride)))
    f = circular(noise(rng, (16, 3, 3, 3)), stride=stride)
    assert_same(f(fe.translate(x, np.multiply(shift, stride))), np.roll(f(x), shift, (1, 2)))
    between = f(fe.translate(x, (shift[0] * stride, shift[1] * stride + 1)))
    assert not any(np.allclose(between, np.roll(f(x), t, (1, 2))) for t in np.ndindex(size))
    report = fe.check_equivariance(f, x)
    assert (report.verdict, report.stride, report.bitwise) == ("strided", stride, True)


@given(generators, st.sampled_from(ACTIVATIONS), shifts)
def test_bias_and_activations_keep_it(rng, activation, shift):
    x = noise(rng, (3, 13, 21))
    f = circular(noise(rng, (16, 3, 3, 3)), noise(rng, (16,)), activation=activation)
    assert_same(f(fe.translate(x, shift)), fe.translate(f(x), shift))


@few
@given(generators, pairs(2, 7), st.integers(1, 2))
def test_zero_padding_spoils_a_band_of_half_the_kernel(rng, kernel, layers):
    layer = fe.Conv2d(noise(rng, kernel), padding="same")
    f = layer if layers == 1 else lambda x: layer(layer(x))
    report = fe.check_equivariance(f, noise(rng, (3, 24, 24)))
    assert (report.verdict, report.bitwise) == ("interior", True)
    assert report.border == layers * (max(kernel) // 2)


@few
@given(generators, pairs(6, 12))
def test_weight_sharing_is_the_cause(rng, size):
    x, weight = noise(rng, (2, *size)), noise(rng, (*size, 16, 2, 3, 3))
    matrix, tied = noise(rng, (x.size, x.size)), np.broadcast_to(weight[0, 0], weight.shape)

    def local(weight):
        return lambda x: fe.locally_connected2d(x, weight, padding_mode="circular")

    for f in (local(weight), lambda x: (matrix @ x.ravel()).reshape(x.shape)):
        assert fe.check_equivariance(f, x).verdict == "broken"
    assert_same(local(tied)(x), circular(weight[0, 0])(x))


@few
@given(generators, st.sampled_from([fe.global_avg_pool2d, fe.global_max_pool2d]))
def test_global_pooling_turns_equivariance_into_invariance(rng, pool):
    x, f = noise(rng, (2, 3, 11, 14)), circular(noise(rng, (16, 3, 3, 3)))
    assert fe.check_equivariance(f, x).verdict == "equivariant"
    report = fe.check_equivariance(lambda x: pool(f(x)), x)
    assert (report.verdict, report.bitwise, report.consistency) == ("invariant", True, 1)


@few
@given(generators)
def test_strided_pooling_is_only_approximately_equivariant(rng):
    x, errors = noise(rng, (4, 32, 32)), []
    for f in (
        lambda x: fe.max_pool2d(x, 2),
        lambda x: fe.blur_pool2d(fe.max_pool2d(x, 2, 1, padding_mode="circular"), 5, 2, "circular"),
    ):
        report = fe.check_equivariance(f, x, [(0, 1), (0, 2)])
        assert (report.verdict, report.stride, report.errors[0, 2]) == ("strided", 2, 0)
        errors.append(report.errors[0, 1])
    assert errors[0] > errors[1] > 0.01  # blurring helps, and does not cure


@pytest.mark.parametrize("stride", [2, 3])
@pytest.mark.parametrize("image", ["noise", "two dots", "signs"])
def test_a_polyphase_network_gives_the_same_bits_for_every_shift(stride, image, rng):
    size = 2 * stride**2
    x = noise(rng, (2, 3, size, size))
    if image == "two dots":  # whose grids tie
        x[:] = 0
        x[..., 0, 0] = x[..., 1, 2] = 1
    x = np.sign(x) if image == "signs" else x
    layers = [
        circular(noise(rng, (16, n, 3, 3)), noise(rng, (16,)), activation="relu") for n in (3, 16)
    ]

    def network(x):
        for layer in layers:
            x = layer(fe.polyphase_downsample2d(x, stride, layout="NCHW")[0])
        return fe.global_avg_pool2d(x, layout="NCHW")

    every_shift = itertools.product(range(size), repeat=2)
    assert len({network(fe.translate(x, shift)).tobytes() for shift in every_shift}) == 1
