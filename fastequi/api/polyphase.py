"""Choose a polyphase grid by a rule that moves with the image."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..cuda.work import on_cpu
from ..interop.arrays import Origin, as_array
from ..kernels.cpu.toolkit.energy import UNDECIDED
from ..problem import dtypes, geometry
from ..problem.arrays import Array, DeviceArray, spec
from ..problem.options import Options, Sizes, parse_options
from ..program import toolkit
from ..program.steps import Call
from .calls import operation

_estimating, _pooling_planes = operation(toolkit.clear_phases), operation(toolkit.global_pool)
_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_HALF = np.uint64(32)


def strongest(x: Any, origin: Origin, stride: Any, layout: Any, device: Any) -> Array:
    """The (images, 2) phases of the grids of largest norm, in an array that has been accepted."""
    if origin.device is None and device in (None, "cpu", "auto"):
        phases: Array = _estimating(stride, layout).call((x,))
        if UNDECIDED not in phases.ravel().tolist():
            return phases
    options = parse_options(stride, layout=layout, device=device)
    toolkit.on_grids(Call((spec(x),)), options)
    return _strongest_exactly(x, origin, options)


def _strongest_exactly(x: Any, origin: Origin, options: Options) -> Array:
    """From sums that no shift changes."""
    arranged, stride = geometry.arrangement(len(x.shape), options.layout), options.stride
    images, channels, rows, columns = arranged.spread(x.shape, 1)
    rms = np.empty((images, math.prod(stride), channels), complex if x.dtype.kind == "c" else float)
    for index, (row, column) in enumerate(np.ndindex(stride)):
        cells: Any = (
            slice(None),
            slice(None),
            slice(row, None, stride[0]),
            slice(column, None, stride[1]),
        )
        grid = _sliced(x, arranged.pick(cells))
        arguments = "global rms", options.layout or "NCHW", options.device
        rms[:, index] = as_array("x", _pooling_planes(*arguments).call_accepted(grid, origin))

    def image(n: int) -> Array:
        cells: Any = [slice(n, n + 1)] + [slice(None)] * 3
        sample = on_cpu(_sliced(x, arranged.pick(cells)))
        return sample.transpose(np.argsort(arranged.order)).reshape(channels, rows, columns)

    return _choose(rms, stride, image)


def _sliced(x: Any, slices: Any) -> Any:
    """A view, on either device."""
    if type(x) is not DeviceArray:
        return x[slices]
    cells = [range(size)[chosen] for size, chosen in zip(x.shape, slices, strict=True)]
    address = x.address + sum(c.start * step for c, step in zip(cells, x.strides, strict=True))
    strides = tuple(c.step * step for c, step in zip(cells, x.strides, strict=True))
    return DeviceArray(
        address, tuple(map(len, cells)), x.dtype, strides, x.device, x.stream, x.owner
    )


def _choose(rms: Array, stride: Sizes, image: Callable[[int], Array]) -> Array:
    """`rms` is (images, grids, channels): the root mean square of each channel on each grid.

    `image(n)` fetches a (channels, rows, columns) image whose grids tie.
    """
    parts = np.fmin(rms.view(np.float64), np.finfo(np.float64).max)  # NaN and infinity win
    peak = np.maximum(parts.max((1, 2), keepdims=True), np.finfo(np.float64).smallest_subnormal)
    with np.errstate(under="ignore"):
        energy = np.square(parts / peak).sum(2)
    best, highest = energy.argmax(1), energy.max(1, keepdims=True)
    leaders = (energy == highest) & (highest > 0)  # in a blank image any grid will do
    for n in np.flatnonzero(leaders.sum(1) > 1):
        views = _fingerprints(image(int(n)))
        keys = views.reshape(-1, stride[0], views.shape[1] // stride[1], stride[1]).min((0, 2))
        tied = np.flatnonzero(leaders[n])
        best[n] = tied[keys.ravel()[tied].argmin()]
    phases = np.empty((len(best), 2), np.int64)
    np.divmod(best, stride[1], out=(phases[:, 0], phases[:, 1]))
    return phases


def _fingerprints(image: Array) -> Array:
    """For each pixel, a hash of the whole image as seen from that pixel.

    Shifting the image shifts the fingerprints. Two are equal only if the shift between them leaves
    the image as it is, and then either grid gives the same result.
    """
    hashes: Array = np.zeros(image.shape[1:], np.uint64)
    for plane in image:
        for part in (plane.real, plane.imag) if plane.dtype.kind == "c" else (plane,):
            hashes = _mixed(hashes, _words(part))
    for axis, size in enumerate(hashes.shape):
        for level in range((size - 1).bit_length()):  # each doubles the cells that a hash covers
            hashes = _mixed(hashes, np.roll(hashes, -(1 << level), axis))
    return hashes


def _words(plane: Array) -> Array:
    """64 bits for each value, the same in any type that holds it."""
    with np.errstate(invalid="ignore"):
        wide = plane.astype(np.float64)
    words = np.where(np.isnan(wide), np.nan, wide).view(np.uint64)
    if dtypes.kind(plane.dtype) in "iu":
        return np.where(abs(wide) < 2**53, words, plane.astype(np.uint64))
    return words


def _mixed(first: Array, second: Array) -> Array:
    mixed = (first ^ first >> _HALF) * _ODD + second
    for _ in range(2):
        mixed ^= mixed >> _HALF
        mixed *= _ODD
    return mixed
