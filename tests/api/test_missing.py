"""`nan_policy="omit"`."""

import dask.array as da
import numba
import numpy as np
import pytest
from calls import ranked_calls
from hypothesis import given
from structures import bell
from support import assert_same, in_layout, noise

import fastequi as fe

OMIT = {"nan_policy": "omit"}


def holed(rng, shape, dtype="f4", share=0.3):
    return np.where(rng.random(shape) < share, np.nan, rng.standard_normal(shape)).astype(dtype)


@given(ranked_calls(dtypes=("f4", "f8"), values=holed))
def test_against_the_reference(call):
    call.weight = np.nan_to_num(abs(call.weight))
    call.bias = None if call.bias is None else np.nan_to_num(call.bias)
    y = call.run(**OMIT)
    np.testing.assert_allclose(
        y, call.expected(**OMIT), 1e-5, 2e-6 * (1 + call.weight.sum()), strict=True
    )
    call.x = da.from_array(call.x, [-(-size // 2) for size in call.x.shape])
    assert_same(call.run(**OMIT).compute(scheduler="sync"), y)


def _mixed(rng):
    return np.array([[rng.random((5, 5))], [-np.ones((5, 5))], [np.outer(bell(5), bell(5))]])


KERNELS = {
    "small": lambda rng: rng.random((3, 3)),
    "separable": lambda _: np.outer(bell(9), bell(9)),
    "ring": lambda _: np.pad(np.zeros((5, 5)), 1, constant_values=1) * np.arange(1, 8),
    "large": lambda rng: rng.random((23, 25)),
    "dense": lambda rng: rng.random((16, 3, 3, 3)),
    "pointwise": lambda rng: rng.random((2, 3, 1, 1)),
    "mixed": _mixed,
}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", KERNELS)
def test_every_algorithm_gives_the_same_bits_under_a_shift(
    each_algorithm, rng, name, dtype, layout
):
    x, weight = holed(rng, (2, 3, 70, 150), dtype), KERNELS[name](rng)
    x[..., 10:50, 20:60] = np.nan
    options = {"padding_mode": "circular", "groups": 3 if name == "mixed" else 1, **OMIT}
    y = fe.conv2d(x, weight, 0.5, activation="tanh", exact=False, **options)
    expected = fe.reference.conv2d(x, weight, 0.5, activation="tanh", **options)
    assert np.isnan(expected).any()
    np.testing.assert_allclose(y, expected, 0, 1e-4 if dtype == "f4" else 1e-12)
    x, y = (in_layout(np.roll(a, (9, -31), (2, 3)), layout) for a in (x, y))
    options |= {"activation": "tanh", "layout": layout}
    assert_same(fe.conv2d(x, weight, 0.5, **options), y)
    for algorithm, layer in each_algorithm(x, weight, 0.5, **options) if name != "mixed" else ():
        assert np.array_equal(layer(x), y, equal_nan=True), algorithm


def test_padding_is_valid_unless_it_is_nan():
    x, kernel = [np.nan, 3.0, 6.0], [1.0, 1.0, 1.0]

    def padded(mode, fill=0):
        return fe.conv1d(x, kernel, padding=1, padding_mode=mode, fill=fill, **OMIT).tolist()

    assert padded("zeros") == [4.5, 13.5, 9]
    assert padded("constant", np.nan) == [9, 13.5, 13.5]
    assert padded("replicate") == [9, 13.5, 15]


def test_integers_and_infinities_are_valid():
    y = fe.conv1d(
        np.array([2, 4, 9], "u1"),
        [0.5, 0.5],
        padding=1,
        padding_mode="constant",
        fill=np.nan,
        dtype="u1",
        **OMIT,
    )
    assert_same(y, np.array([2, 3, 6, 9], "u1"))
    assert fe.conv1d([np.inf, np.nan, 1], [1, 1], **OMIT).tolist() == [np.inf, 2]


def test_astropy_agrees(rng):
    convolve = pytest.importorskip("astropy.convolution").convolve
    x, kernel = holed(rng, (60, 70), "f8"), np.outer(bell(7), bell(9)) * rng.random((7, 9))
    for boundary, mode in ("fill", "zeros"), ("wrap", "circular"), ("extend", "replicate"):
        y = fe.conv2d(
            x, kernel / kernel.sum(), padding="same", padding_mode=mode, flip=True, **OMIT
        )
        np.testing.assert_allclose(y, convolve(x, kernel, boundary), 0, 1e-13)


def test_a_plan_runs_in_jitted_code_with_little_scratch(rng):
    x, layer = holed(rng, (40, 50)), fe.Conv2d(np.outer(bell(9), bell(9)), **OMIT)
    out = np.empty((32, 42), "f4")
    numba.njit(lambda plan, x, out: plan(x, out))(layer.plan(x.shape, x.dtype), x, out)
    assert_same(out, layer(x))
    executable = layer.plan((30_000, 30_000), "f4")._executable
    assert not executable.temporaries and executable.launches[0].work.scratch_bytes < 4 << 20


@pytest.mark.parametrize("weight", [[[1, -1]], [[1, np.inf]], [[1j, 1]]], ids=str)
def test_kernels_that_cannot_be_rescaled_are_refused(rng, weight):
    x, out = noise(rng, (4, 5)), np.zeros((4, 4), "c8" if np.iscomplexobj(weight) else "f4")
    for call in (
        lambda: fe.conv2d(x, weight, out=out, **OMIT),
        lambda: fe.conv2d(da.from_array(x), weight, **OMIT),
        lambda: fe.Conv2d(weight, **OMIT),
    ):
        with pytest.raises((ValueError, TypeError), match="nan_policy='omit' needs"):
            call()
    assert not out.any()


def test_the_adjoint_and_other_policies_are_refused():
    with pytest.raises(ValueError, match="no transpose"):
        fe.Conv2d(np.ones((3, 3)), **OMIT).adjoint(np.ones((5, 5)))
    with pytest.raises(ValueError, match="'propagate', 'omit'"):
        fe.conv2d(np.ones((5, 5)), np.ones((3, 3)), nan_policy="raise")


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((21, 23), {"dilation": (2, 3)}),
        ((21, 23), {"stride": (3, 2)}),
        ((21, 23), {"dilation": (200, 4), "stride": (1, 6)}),
        ((401, 1), {}),
        ((1, 401), {"dilation": 2}),
        ((3, 2, 21, 23), {}),
    ],
    ids=str,
)
def test_the_fft_takes_every_window(each_algorithm, rng, shape, options):
    x, weight = holed(rng, (2, 2, 150, 170)), rng.random(shape)
    options = {"padding_mode": "reflect", **options, **OMIT}
    results = {name: layer(x) for name, layer in each_algorithm(x, weight, **options)}
    assert "Fourier" in results
    np.testing.assert_allclose(
        y := results.popitem()[1], fe.reference.conv2d(x, weight, **options), 0, 1e-4
    )
    for other in results.values():
        assert_same(other, y)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_a_kernel_that_overhangs_its_map(each_algorithm, rng, mode):
    x, weight = holed(rng, (64, 5, 5)), rng.random((64, 1, 21, 21))
    options = {"padding": "same", "padding_mode": mode, "groups": 64, "layout": "NCHW", **OMIT}
    expected = fe.reference.conv2d(x, weight, **options)
    for name, layer in each_algorithm(x, weight, **options):
        np.testing.assert_allclose(layer(x), expected, 0, 1e-4, err_msg=name)
