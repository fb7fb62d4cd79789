"""Large kernels, against rational arithmetic and under every change that must keep their bits."""

from fractions import Fraction

import numpy as np
import pytest
from hard_data import IMAGES, KERNELS
from support import VIEWS, assert_same, channels_first, in_layout, noise

import fastequi
from fastequi import Conv2d, conv2d

U = Fraction(1, 2**53)
_FINITE = [
    name for name in IMAGES if not any(word in name for word in ("NaN", "finit", "overflow"))
]


def _products(window, weight):
    pairs = zip(window.ravel().tolist(), weight.ravel().tolist(), strict=True)
    return [Fraction(x) * Fraction(w) for x, w in pairs if x]


def _windows(rng, x, y, weight, count):
    """Some outputs, with their windows."""
    for place in rng.integers(y.shape, size=(count, 2)):
        corner = (slice(at, at + taps) for at, taps in zip(place, weight.shape, strict=True))
        yield y[tuple(place)], x[tuple(corner)]


def _rounded(value, dtype):
    return np.dtype(dtype).type(float(value))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("image", _FINITE)
def test_the_result_is_a_rounding_of_the_sum_within_the_stated_bound(rng, image, dtype):
    x = IMAGES[image](rng, (120, 140), np.finfo(dtype)).astype(dtype)
    for kernel in ("noise", "narrow bell", "cancelling"):
        weight = KERNELS[kernel](rng, (21, 23)).astype(dtype)
        relative = (21 + 23 + 2) * U if dtype == "f4" else (4 * weight.size + 32) * U * U
        for y, window in _windows(rng, x, conv2d(x, weight), weight, 4):
            products = _products(window, weight)
            total, error = sum(products), relative * sum(map(abs, products))
            error += len(products) * Fraction(1, 2**1074)
            assert _rounded(total - error, dtype) <= y <= _rounded(total + error, dtype)


@pytest.mark.parametrize("shape", [(31, 33), (1, 700), (700, 1), (3, 200), (129, 129)], ids=str)
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "u2", "i4"])
def test_noise_gives_the_rational_sum_rounded_once(rng, dtype, shape):
    kind = np.dtype(dtype).kind
    size = [taps + (300 if taps > 3 else 2) for taps in shape]
    x = rng.integers(2**16, size=size).astype(dtype) if kind in "ui" else noise(rng, size, dtype)
    weight = noise(rng, shape, {"u": "f4", "i": "f8"}.get(kind, dtype))
    padded = np.stack([x, np.zeros_like(x)]), np.stack([weight, weight])[None]
    y = conv2d(*padded)[0]  # with two input channels, a single row of weights has no structure
    for value, window in _windows(rng, x, y, weight, 1 + 3000 // weight.size):
        a, b, c, d = window.real, window.imag, weight.real, weight.imag
        real, imaginary = _products(a, c) + _products(b, -d), _products(a, d) + _products(b, c)
        assert value.real == _rounded(sum(real), y.real.dtype)
        assert value.imag == _rounded(sum(imaginary), y.real.dtype)


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4"])
def test_integers_are_exact(rng, dtype):
    limits = np.iinfo(dtype)
    x = rng.choice([limits.min, limits.max, 0, 1], (150, 160)).astype(dtype)
    weight = rng.integers(-999, 999, (33, 35))
    windows = np.lib.stride_tricks.sliding_window_view(x.astype("i8"), weight.shape)
    assert_same(conv2d(x, weight, dtype="i8"), np.einsum("ijuv,uv->ij", windows, weight))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_nan_and_infinity_reach_just_their_windows(rng, dtype):
    x, weight = noise(rng, (200, 260), dtype), noise(rng, (31, 33), dtype)
    weight[5, 7], clean = 0, x.copy()
    x[40, 50], x[50, 60], x[150, 200] = np.inf, -np.inf, np.nan
    y, expected = conv2d(x, weight), fastequi.reference.conv2d(x, weight)
    is_finite = np.isfinite(expected)
    assert_same(y, np.where(is_finite, conv2d(clean, weight), expected))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("image", ["stars on noise", "offset", "discs", "many stars", "NaN"])
def test_an_output_depends_only_on_its_window(rng, image, dtype):
    x = np.stack([IMAGES[image](rng, (240, 300), None) for _ in range(2)]).astype(dtype)
    weight = KERNELS["cancelling"](rng, (33, 35))
    layer = Conv2d(weight, padding_mode="circular")
    assert "algorithm: FFT with a rounding test" in str(layer.plan(x.shape, x.dtype))
    y = layer(x)
    assert_same(layer(np.roll(x, (17, 101), (1, 2))), np.roll(y, (17, 101), (1, 2)))
    assert_same(conv2d(x[1, 100:135, 90:130], weight), y[1, 116:119, 107:113])
    assert_same(conv2d(x, weight, stride=(2, 3)), y[:, 16:-16:2, 17:-17:3])
    spread = x[:, :80, :80].repeat(2, 1).repeat(3, 2)
    assert_same(conv2d(spread, weight, dilation=(2, 3))[:, ::2, ::3], y[:, 16:64, 17:63])
    last = conv2d(in_layout(x, "NHWC"), weight, padding_mode="circular", layout="NHWC")
    assert_same(channels_first(last, "NHWC"), y)
    for view in ("transposed", "reversed", "spaced"):
        assert_same(layer(VIEWS[view](x)), y)
    fastequi.set_num_threads(1)
    assert_same(conv2d(x, weight, padding_mode="circular"), y)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_dask_chunks_give_the_same_bits(rng, dtype):
    dask_array = pytest.importorskip("dask.array")
    x = IMAGES["stars on noise"](rng, (260, 300), None).astype(dtype)
    layer = Conv2d(noise(rng, (31, 33)), padding_mode="reflect")
    assert_same(layer(dask_array.from_array(x, ((200, 3, 57), (170, 130)))).compute(), layer(x))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_transpose_is_the_convolution_with_the_turned_kernel(rng, dtype):
    y, weight = noise(rng, (1, 1, 100, 120), dtype), noise(rng, (1, 1, 42, 44), dtype)
    spread = fastequi.conv_transpose2d(y, weight, stride=2, padding=0)
    assert_same(
        spread[..., ::2, 1::2], conv2d(y, weight[..., ::2, 1::2], padding=(20, 21), flip=True)
    )


def _notes(x_shape, weight_shape, dtype, **options):
    weight = np.random.default_rng(0).random(weight_shape)
    return Conv2d(weight, padding="same", **options).plan(x_shape, dtype)._executable.notes()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((3000, 3000), (41, 41), {"stride": 2}),
        ((3000, 3000), (41, 41), {"dilation": 3}),
        ((1, 2_000_000), (1, 2001), {}),
        ((1, 2_000_000), (1, 40_001), {}),
        ((2_000_000, 1), (2001, 1), {}),
        ((5000, 500), (2001, 1), {}),
        ((3, 100_000), (3, 999), {}),
    ],
    ids=str,
)
def test_the_fft_takes_any_shape(x, weight, options, dtype):
    assert _notes(x, weight, dtype, **options)["algorithm"].startswith("FFT")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_scratch_does_not_grow_with_the_image(dtype):
    for side in (1_000, 30_000):
        notes = _notes((side, side), (63, 63), dtype)
        threads, scratch = (int(notes[n].split()[0].rstrip(",")) for n in ("threads", "scratch"))
        assert scratch / threads < 14 << 20
