"""The FFT with a rounding test gives the direct sum's bits, on any data."""

import numpy as np
import pytest
from support import assert_same, noise

from fastequi import Conv2d, conv2d, reference
from fastequi.cpu.conv import transforms

SIZE = 150, 210


def _stars(rng, density):
    return np.where(rng.random(SIZE) < density, rng.pareto(1, SIZE), 0)


def _with(value, where):
    def image(rng):
        x = noise(rng, SIZE)
        x[where] = value
        return x

    return image


def _sparse_and_not_finite(rng):
    x = _stars(rng, 0.002)
    x[40, 50], x[45, 60], x[100, 150] = np.inf, -np.inf, np.nan
    return x


IMAGES = {
    "noise": lambda rng: noise(rng, SIZE),
    "photo": lambda rng: rng.integers(0, 256, SIZE),
    "flat": lambda rng: np.full(SIZE, 0.7),
    "zeros": lambda rng: np.zeros(SIZE),
    "30 orders": lambda rng: noise(rng, SIZE) * 10 ** rng.uniform(-15, 15, SIZE),
    "30 orders, sorted": lambda rng: noise(rng, SIZE) * np.logspace(-15, 15, SIZE[1]),
    "subnormal": lambda rng: noise(rng, SIZE) * 1e-42,
    "overflowing": lambda rng: rng.uniform(-1, 1, SIZE) * 3e37,
    "few stars": lambda rng: _stars(rng, 0.0005),
    "many stars": lambda rng: _stars(rng, 0.02),
    "half empty": _with(0, np.s_[:, 100:]),
    "hot pixel": _with(1e30, (70, 70)),
    "NaN": _with(np.nan, (70, 70)),
    "NaN region": _with(np.nan, np.s_[20:90, :80]),
    "infinities": _with([np.inf, -np.inf], ([70, 75], [70, 80])),
    "sparse and not finite": _sparse_and_not_finite,
}


def _bell(width):
    rows, columns = np.ogrid[-10:11, -13:14]
    return np.exp(-(rows**2 + columns**2) / (2 * width**2))


KERNELS = {
    "noise": lambda rng: noise(rng, (21, 27)),
    "narrow bell": lambda rng: _bell(1.0) * rng.uniform(1, 1.01, _bell(1.0).shape),
    "cancelling": lambda rng: _bell(3) / _bell(3).sum() - _bell(4) / _bell(4).sum(),
    "alternating": lambda rng: rng.integers(1, 3, (21, 19)).repeat(2, 1) * (-1) ** np.arange(38),
    "shift": lambda rng: np.pad([[1.0]], ((3, 17), (20, 6))),
    "infinite": lambda rng: np.pad([[np.inf]], ((3, 17), (20, 6)), constant_values=1),
}


def _check(each_algorithm, x, weight, bias=None, **options):
    results = {name: layer(x) for name, layer in each_algorithm(x, weight, bias, **options)}
    by_fft = results.pop("Fourier")
    assert results
    for direct in results.values():
        assert_same(by_fft, direct)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("image", IMAGES)
def test_hostile_data(each_algorithm, rng, image, kernel):
    x, weight = IMAGES[image](rng).astype(np.float32), KERNELS[kernel](rng)
    _check(each_algorithm, x, weight, padding_mode="reflect")
    x = np.stack([x, np.roll(x, 9, 0)])
    _check(
        each_algorithm, x, np.stack([weight, weight[::-1]])[None], 1e-3, stride=(1, 2), padding=5
    )


@pytest.mark.parametrize("side", [size for size in transforms.SIZES if 32 <= size <= 640])
def test_every_transform_length(each_algorithm, rng, side):
    x, weight = noise(rng, (side, 40)), noise(rng, (side - 3, 21))
    _check(each_algorithm, x, weight)
    _check(each_algorithm, x.T, weight.T)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("uint8", {"dtype": "uint8"}), ("complex64", {}), ("float32", {"activation": "relu"})],
)
def test_types_and_channels_last(each_algorithm, rng, dtype, options):
    x, weight = (abs(noise(rng, (2, 60, 70, 3))) * 50).astype(dtype), noise(rng, (21, 27)) / 20
    _check(each_algorithm, x, weight, [1, 2, 3], padding="same", layout="NHWC", **options)


def test_it_is_the_default_and_equivariant(rng):
    x, layer = noise(rng, (300, 400)), Conv2d(noise(rng, (45, 45)), padding_mode="circular")
    assert "algorithm: FFT with a rounding test" in str(layer.plan(x.shape, x.dtype))
    assert_same(layer(np.roll(x, (17, 101), (0, 1))), np.roll(layer(x), (17, 101), (0, 1)))
    assert_same(conv2d(x[:47, :50], layer.weight), layer(x)[22:25, 22:28])


def test_a_blurred_star_field_has_exact_zeros_and_no_negative_pixel(rng):
    x, weight = _stars(rng, 0.0005).astype(np.float32), _bell(3)
    y = conv2d(x, weight, padding="same")
    assert y.min() == 0
    assert_same(y == 0, reference.conv2d(x, weight, padding="same") == 0)


def test_scratch_does_not_grow_with_the_image(rng):
    layer = Conv2d(noise(rng, (63, 63)), padding="same")
    for side in (1_000, 30_000):
        notes = layer.plan((side, side), np.float32)._executable.notes()
        threads, scratch = (
            int(notes[name].split()[0].rstrip(",")) for name in ("threads", "scratch")
        )
        assert scratch / threads < 4 << 20
