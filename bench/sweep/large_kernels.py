"""`python -m bench.sweep.large_kernels`: rewrite the figures of docs/large-kernels.md."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fastequi
from fastequi.problem.arrays import Array

from ..harness import figures, timing
from ..harness.measure import seconds

_SIZE, _SIDE = (1024, 1024), 63
_DTYPES = "float32", "float64"
_ROUNDS = 3
_SHAPES = [
    *((_SIZE, (side, side)) for side in (17, 31, 63, 127, 255, 511)),
    ((1, 2_000_000), (1, 2001)),
    ((1, 2_000_000), (1, 20_001)),
    ((4000, 500), (1001, 1)),
]


def _milliseconds(calls: list[Callable[[], object]]) -> list[float]:
    """The least time of each. They take turns, so that a slow spell of the machine hits all."""

    def once(call: Callable[[], object]) -> float:
        timing.wait_for_idle_threads()
        return 1e3 * seconds(call)

    return [*np.min([[once(call) for call in calls] for _ in range(_ROUNDS)], 0)]


def _squared_radii(shape: tuple[int, ...]) -> Array:
    """From the middle, and askew, so that no function of them is separable."""
    rows, columns = np.indices(shape) - np.reshape(shape, (2, 1, 1)) // 2
    radii: Array = rows**2 + rows * columns / 2 + columns**2
    return radii


def _psf(shape: tuple[int, ...]) -> Array:
    speckle = np.random.default_rng(1).uniform(1, 1.25, shape)
    psf: Array = speckle / (1 + _squared_radii(shape) / max(shape)) ** 2.5
    return psf / float(psf.sum())


def _call(x: Array, kernel: Array, **options: Any) -> Callable[[], object]:
    return functools.partial(fastequi.Conv2d(kernel, padding_mode="reflect", **options), x)


def _peers(x: Array, kernel: Array) -> list[Callable[[], object]]:
    import cv2
    from scipy import fft, signal

    pads, threads = [(side // 2,) * 2 for side in kernel.shape], fastequi.get_num_threads()
    size = [fft.next_fast_len(a + b - 1, True) for a, b in zip(x.shape, kernel.shape, strict=True)]
    spectrum = fft.rfft2(kernel, size)

    def by_blocks() -> object:
        with fft.set_workers(threads):
            return signal.oaconvolve(np.pad(x, pads, "reflect"), kernel, "valid")

    def whole() -> object:
        with fft.set_workers(threads):
            return fft.irfft2(fft.rfft2(np.pad(x, pads, "reflect"), size) * spectrum, size)

    return [by_blocks] if 1 in kernel.shape else [whole, lambda: cv2.filter2D(x, -1, kernel)]


def _sizes() -> Iterator[list[str]]:
    for dtype in _DTYPES:
        for size, shape in _SHAPES:
            noise = np.random.default_rng(0).standard_normal(size).astype(dtype)
            kernel = _psf(shape).astype(dtype)
            ours = [
                _call(abs(noise), kernel),
                _call(noise, kernel),
                _call(noise, kernel, exact=False),
            ]
            times = _milliseconds([*ours, *_peers(noise, kernel)])
            names = ["x".join(map(str, sides)) for sides in (size, shape)]
            yield [dtype, *names, *(f"{t:.1f}" for t in (*times[:3], min(times[3:])))]


def _hard_data() -> Iterator[list[str]]:
    from scipy import ndimage

    rng, (rows, columns) = np.random.default_rng(0), np.indices(_SIZE)
    noise, positive, luck = rng.standard_normal(_SIZE), rng.random(_SIZE), rng.random(_SIZE)
    stars = (luck < 1e-4) * positive * 6e4
    discs = np.hypot(rows % 300 - 150, columns % 340 - 150) < 100
    psf, bell = _psf((_SIDE, _SIDE)), np.exp(-_squared_radii((_SIDE, _SIDE)) / 55)
    zero_sum, ramp = psf - psf.mean(), (rows + 0.37 * columns) / 100
    cases = {
        "noise": (noise, psf),
        "positive values": (positive, psf),
        "whole numbers to 255, under a disc of ones": (
            np.floor(256 * positive),
            1.0 * (bell > 1e-7),
        ),
        "noise, and a star of up to 60,000 in 10,000 pixels": (noise + stars, psf),
        "the same, with stars 10 pixels wide": (
            noise + ndimage.gaussian_filter(10 * stars, 2),
            psf,
        ),
        "noise plus 10,000": (noise + 1e4, psf),
        "noise plus 100, under a kernel that sums to zero": (noise + 100, zero_sum),
        "flat, under that kernel": (np.full(_SIZE, 0.7), zero_sum),
        "flat discs on a flat ground, under that kernel": (np.where(discs, 0.7, 0.2), zero_sum),
        "discs of ones on zeros": (discs, psf),
        "a star in 10,000 pixels, zeros between": (stars, psf),
        "a star in 500 pixels": ((luck < 2e-3) * positive, psf),
        "a star in 100 pixels": ((luck < 1e-2) * positive, psf),
        "noise, and a NaN in 10,000 pixels": (np.where(luck < 1e-4, np.nan, noise), psf),
        "noise, and an infinity in 10,000 pixels": (np.where(luck < 1e-4, np.inf, noise), psf),
        "**Slow:** noise plus 10,000, under a kernel that sums to zero": (noise + 1e4, zero_sum),
        "**Slow:** a ramp, under a kernel that cancels it": (ramp, bell - bell.mean()),
        "**Slow:** discs of ones on zeros, under a bell with edges at 6 sigma": (discs, bell),
        "**Slow:** discs of 9.97e36 on positive values": (np.where(discs, 9.97e36, positive), psf),
    }
    calls = [_call(x.astype(dtype), kernel) for x, kernel in cases.values() for dtype in _DTYPES]
    for name, times in zip(cases, np.reshape(_milliseconds(calls), (-1, 2)), strict=True):
        yield [name, *(f"{t:.1f}" for t in times)]


def main() -> None:
    timing.keep_freed_memory()
    head = ["Type", "Image", "Kernel", "Positive values", "Noise", "`exact=False`", "Fastest peer"]
    for name, table in [
        ("sizes", lambda: figures.table(head, _sizes(), 3)),
        ("hard", lambda: figures.table(["Image", *_DTYPES], _hard_data())),
    ]:
        figures.fill_in("docs/large-kernels.md", {name: (text := table())})
        print(text, end="\n\n")


if __name__ == "__main__":
    main()
