"""A short tour on a generated image."""

import textwrap
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

from .. import Conv2d, __version__, check_equivariance, conv2d, get_num_threads, reference
from ..kernels.cpu.engine import target
from ..problem.arrays import Array

_SHADES = np.array(list(" .:-=+*#%@"))
_LAPLACIAN = np.array([[1, 4, 1], [4, -20, 4], [1, 4, 1]], np.float32) / -6


def run() -> None:
    print(f"fastequi {__version__}, {target.NAME}, {get_num_threads()} threads")
    print("Each kind of call compiles once, which takes a few seconds.", flush=True)
    image = _image(16, 32)
    _show_a_convolution(image)
    _show_equivariance(image)
    _show_speed()


def _image(height: int, width: int) -> Array:
    """A disc, and a bar that touches the right edge, under a little noise."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    shapes = (np.hypot(x - 0.33, y - 0.5) < 0.27) | ((x > 0.72) & (abs(y - 0.4) < 0.2))
    return np.asarray(shapes + np.random.default_rng(0).random(x.shape) / 100, np.float32)


def _drawing(image: Array) -> list[str]:
    levels = (image.clip(0) / image.max() * (len(_SHADES) - 1)).round().astype(int)
    return ["".join(row) for row in _SHADES[levels]]


def _show_a_convolution(image: Array) -> None:
    print('\n1. edges = conv2d(image, laplacian, padding_mode="circular")')
    edges = conv2d(image, _LAPLACIAN, padding_mode="circular")
    for before, after in zip(_drawing(image), _drawing(edges), strict=True):
        print(f"   |{before}|  |{after}|")
    error = abs(edges - reference.conv2d(image, _LAPLACIAN, padding_mode="circular")).max()
    print(f"   The largest difference from the naive float64 sum is {error:.1e}.")
    if not error < 1e-5:
        raise SystemExit("That is wrong. Please report it, with `python -m fastequi info`.")


def _show_equivariance(image: Array) -> None:
    print("\n2. Does shifting the image shift the result?")
    cases: dict[str, Callable[[Array], Array]] = {
        "circular padding": Conv2d(_LAPLACIAN, padding_mode="circular"),
        "zero padding": Conv2d(_LAPLACIAN, padding="same"),
        "circular padding and stride 2": Conv2d(_LAPLACIAN, stride=2, padding_mode="circular"),
    }
    for name, layer in cases.items():
        print(f"   With {name}:")
        print(textwrap.indent(textwrap.fill(str(check_equivariance(layer, image)), 74), " " * 6))


def _show_speed() -> None:
    print("\n3. Speed")
    rng = np.random.default_rng(0)
    cases: dict[str, tuple[Array, Array]] = {
        "3x3 filter on 1080x1920": (_image(1080, 1920), _LAPLACIAN),
        "64 to 64 channels, 3x3 on 56x56": (
            rng.random((64, 56, 56), np.float32),
            rng.random((64, 64, 3, 3), np.float32),
        ),
    }
    for name, (x, weight) in cases.items():
        layer = Conv2d(weight, padding_mode="circular")
        y = layer(x)
        seconds = min(timeit.repeat(partial(layer, x, y), number=1, repeat=200))
        naive = timeit.timeit(
            partial(reference.conv2d, x, weight, padding_mode="circular"), number=1
        )
        rate = 2 * y.size * np.prod(weight.shape[-3:]) / seconds / 1e9
        print(
            f"   {name + ':':33}{seconds * 1e3:5.2f} ms, {rate:3.0f} GFLOP/s, "
            f"{naive / seconds:.0f}x the naive sum",
            flush=True,
        )
