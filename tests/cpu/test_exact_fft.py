"""The FFT with a rounding test gives the direct sum's bits, on any data."""

import numpy as np
import pytest
from hard_data import IMAGES, KERNELS, bell, stars
from support import assert_same, noise

from fastequi import Conv2d, conv2d, reference
from fastequi.cpu.conv import algorithms, fft
from fastequi.cpu.fft import tiling, transforms
from fastequi.kernels.cpu.engine import target
from fastequi.kernels.cpu.engine.compiler import traced_routine
from fastequi.kernels.cpu.fft.block import Arrays
from fastequi.kernels.cpu.fft.settle import Estimates

SIZE = 90, 130


def _check(each_algorithm, x, weight, bias=None, **options):
    results = {name: layer(x) for name, layer in each_algorithm(x, weight, bias, **options)}
    by_fft = results.pop("Fourier")
    assert results
    for direct in results.values():
        assert_same(by_fft, direct)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("image", IMAGES)
def test_hostile_data(each_algorithm, rng, image, dtype):
    x = IMAGES[image](rng, SIZE, np.finfo(dtype)).astype(dtype)
    for kernel in KERNELS.values():
        weight = kernel(rng, (21, 27))
        _check(each_algorithm, x, weight, padding_mode="reflect")
        pair, weights = np.stack([x, np.roll(x, 9, 0)]), np.stack([weight, weight[::-1]])
        weights = np.stack([weights, -weights[::-1]])
        _check(each_algorithm, pair, weights, [1e-3, 0], stride=(3, 2), padding=5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(1, 401), (401, 1), (3, 140), (140, 3), (2049, 1)], ids=str)
def test_hostile_data_under_thin_kernels(each_algorithm, rng, shape, dtype):
    size = [11 if taps < 8 else taps + 400 for taps in shape]
    for image in IMAGES.values():
        x = image(rng, size, np.finfo(dtype)).astype(dtype)
        for kernel in ("narrow bell", "cancelling"):
            weight = KERNELS[kernel](rng, shape)
            # With two input channels, the weight's structure does not count.
            _check(each_algorithm, np.stack([x, x[::-1]]), np.stack([weight, weight])[None])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 2), (2, 2), ((2, 3), (3, 2)), (7, 1), (4, 6)])
def test_strides_and_dilation(each_algorithm, rng, stride, dilation, dtype):
    for image in ("noise", "discs", "NaN"):
        x, weight = IMAGES[image](rng, (131, 200), None).astype(dtype), noise(rng, (20, 21))
        options = {"stride": stride, "dilation": dilation}
        _check(each_algorithm, x, weight, **options)
        _check(each_algorithm, x[:5], weight, padding_mode="circular", **options)


@pytest.mark.parametrize("odd", transforms.ODD_FACTORS)
@pytest.mark.parametrize("power", range(7))
def test_every_transform_length(each_algorithm, monkeypatch, rng, odd, power):
    x, weight = noise(rng, (40, 45), "f8"), noise(rng, (20, 21))
    points = odd * target.lanes(8) << power, 128 * target.lanes(8) >> power
    for shape in (points, points[::-1]):
        monkeypatch.setattr(tiling, "tiles", lambda *_, shape=shape: [shape])
        _check(each_algorithm, x, weight)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("uint8", {"dtype": "uint8"}),
        ("int32", {}),
        ("complex64", {}),
        ("complex128", {}),
        ("float32", {"activation": "relu"}),
    ],
)
def test_types_and_channels_last(each_algorithm, rng, dtype, options):
    x, weight = (abs(noise(rng, (2, 60, 70, 3))) * 50).astype(dtype), noise(rng, (21, 27)) / 20
    _check(each_algorithm, x, weight, [1, 2, 3], padding="same", layout="NHWC", **options)


@traced_routine(Arrays)
def _sum_nothing(arrays):
    pass


@traced_routine(Estimates)
def _refine_nothing(estimates):
    pass


def _wrong_outputs(monkeypatch, x, weight, *allowed):
    """How many outputs the FFT gets wrong, if it may settle them only by some methods."""
    expected = conv2d(x, weight)

    class Hobbled(fft.Fourier):
        def compile(self):
            idle = {
                "sum_in_order": _sum_nothing,
                "settle_flat": _sum_nothing,
                "refine": _refine_nothing,
            }
            stubs = {name: stub() for name, stub in idle.items() if name not in allowed}
            return super().compile()._replace(**stubs)

        def prices(self, layout):
            dear = {"scatter": "scattered_input", "windows": "flagging"}
            prices = {price: 2**40 for name, price in dear.items() if name not in allowed}
            return super().prices(layout)._replace(**prices)

        def kernels(self, tables, layout):
            if "more levels" not in allowed:
                layout.slicing = layout.slicing._replace(levels=self.usual_levels)
            return super().kernels(tables, layout)

    with monkeypatch.context() as patch:
        patch.setattr(algorithms, "ALGORITHMS", [Hobbled])
        return np.count_nonzero(Conv2d(weight)(x) != expected)


@pytest.mark.parametrize(
    ("methods", "image", "kernel", "dtype"),
    [
        (["sum_in_order"], "ramp", "cancelling", "f4"),
        (["sum_in_order"], "ramp", "cancelling", "f8"),
        (["refine"], "noise", "noise", "f4"),  # by `sum_by_columns`
        (["refine"], "noise", "noise", "f8"),
        (["more levels"], "bright patch", "noise", "f4"),
        (["more levels"], "offset", "cancelling", "f8"),
        (["more levels"], "offset", "cancelling noise", "f4"),
        (["scatter"], "few stars", "narrow bell", "f4"),
        (["scatter"], "many stars", "narrow bell", "f8"),
        (["scatter"], "stars on noise", "noise", "f4"),
        (["scatter"], "stars on noise", "noise", "f8"),
        (["windows"], "half empty", "noise", "f4"),
        (["windows", "sum_in_order"], "stripes", "odd", "f8"),
        (["windows", "settle_flat"], "discs", "cancelling noise", "f4"),
    ],
    ids=str,
)
def test_each_method_settles_its_kind_of_data(monkeypatch, rng, methods, image, kernel, dtype):
    x = IMAGES[image](rng, (300, 400), np.finfo(dtype)).astype(dtype)
    weight = KERNELS[kernel](rng, (31, 33))
    with_them, without = (_wrong_outputs(monkeypatch, x, weight, *some) for some in (methods, []))
    assert 10 * with_them < without


@pytest.mark.parametrize(("dtype", "largest"), [("f4", 2**8), ("f8", 2**8), ("f8", 2**25)])
def test_whole_numbers_need_no_settling(monkeypatch, rng, dtype, largest):
    """Many of these sums are zero, or halfway between two floats."""
    x, weight = rng.integers(largest, size=(200, 300)), rng.integers(largest, size=(41, 41))
    x[:, :100] = 0
    assert _wrong_outputs(monkeypatch, x.astype(dtype), weight) == 0


def test_twiddles_are_as_close_as_the_bound_takes_them_to_be():
    mpmath, turn = pytest.importorskip("mpmath"), 4 * 320 * 192
    numerators = np.arange(0, turn, 97)
    with mpmath.workprec(100):
        pairs = zip(numerators.tolist(), transforms._roots(numerators, turn).tolist(), strict=True)
        error = max(abs(mpmath.expjpi(mpmath.mpf(2 * n) / turn) - root) for n, root in pairs)
    assert error <= transforms.TWIDDLE_UNITS * 2.0**-53


def test_a_blurred_star_field_has_exact_zeros_and_no_negative_pixel(rng):
    x, weight = stars(rng, (150, 210), 0.0005).astype(np.float32), bell((21, 27), 4)
    y = conv2d(x, weight, padding="same")
    assert y.min() == 0
    assert_same(y == 0, reference.conv2d(x, weight, padding="same") == 0)
