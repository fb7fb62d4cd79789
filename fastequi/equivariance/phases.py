"""Choose a polyphase grid by a rule that moves with the image."""

from collections.abc import Callable

import numpy as np

from .. import dtypes
from ..arrays import Array
from ..options import Pair

_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_HALF = np.uint64(32)


def choose(rms: Array, stride: Pair, image: Callable[[int], Array]) -> Array:
    """The (images, 2) phases of the grids of largest norm.

    `rms` is (images, grids, channels): the root mean square of each channel on each grid.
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
