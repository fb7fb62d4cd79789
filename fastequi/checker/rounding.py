"""How much a function's output varies, and how much of an error can be its rounding.

A type's epsilon says little about that: `f` may add an offset, cancel, or compute in another type.
So rounding is measured, as what the output does when the last bits of the input change.
"""

from typing import NamedTuple

import numpy as np

from ..problem import dtypes
from ..problem.arrays import Array
from .numerics import PLANE, epsilon, loudness, magnitudes, variations, widened
from .probe import Probe

MARGIN = 4  # over the measured rounding, since many shifts each have a chance to exceed it
_FEW_CELLS = 32  # too few in a plane to measure it apart from the others
_NOTICED = 0.1  # the share of a plane's cells that a nudge must change
_LARGEST_NUDGE = 2.0**-6  # of the input's variation


class Rounding(NamedTuple):
    """Bounds on the rounding error of each plane of the output."""

    measured: Array
    possible: Array  # also allows for what no input shows, such as rounded coordinates
    mean: float = 0  # a bound on the mean error of the whole output, which no offset raises


def output_variation(probe: Probe) -> float:
    """What errors are shares of. Outputs with flat planes vary among themselves, and with x."""
    largest = float(magnitudes(probe.base).max())
    found = float(variations(probe.base).max())
    if not found:
        found = float(variations(probe.base.reshape(1, 1, 1, -1)).max())
        if (halved := probe.with_image(widened(probe.image) / 2)) is not None:
            found = max(found, float(_changes(halved, probe).max()))
    return min(found, largest) or largest or 1.0


def is_swallowed(probe: Probe) -> bool:
    """Whether the output follows x, but by less than its last place."""
    if not (epsilon(probe.out_dtype) and probe.base.any()) or variations(probe.base).any():
        return False

    def scaled(factor: float) -> Probe:
        return probe.with_image(widened(probe.image) * factor) or probe

    loud = scaled(min(loudness(probe.host.dtype), 2.0**20))
    if probe.is_image:
        return bool(variations(loud.base).any())
    return bool(_changes(loud, probe).any() and not _changes(scaled(0.5), probe).any())


def _changes(other: Probe, probe: Probe) -> Array:
    return np.nan_to_num(abs(widened(other.base) - widened(probe.base)), posinf=0)


def rounding_of(probe: Probe, variation: float) -> Rounding:
    """Integer results must be equal."""
    base, unit = probe.base, epsilon(probe.out_dtype)
    if not unit:
        return Rounding(np.zeros(()), np.zeros(()))
    # Half types are summed in float32, so their last place covers all that happens before it.
    working = min(max(unit, epsilon(probe.host.dtype)), epsilon(dtypes.FLOAT32))
    varying = np.ones(base.shape, bool)
    if probe.is_image:
        varying = (base != np.roll(base, 1, 2)) | (base != np.roll(base, 1, 3))
    is_small = varying.sum(PLANE, keepdims=True) < _FEW_CELLS

    last_place = unit * magnitudes(base)
    if probe.out_dtype.kind != "V":
        last_place += float(np.finfo(probe.out_dtype).smallest_subnormal)
    # A generous bound for a long computation: a third of the digits lost.
    usual = working ** (2 / 3) * np.where(is_small, variation, variations(base))
    found = _noise(probe, varying)
    if found is None:
        bound = usual + 2 * MARGIN * last_place
        return Rounding(bound, bound, float(usual.max()))
    noise, mean = found
    measured = np.maximum(MARGIN * np.where(is_small, noise.max(), noise), 2 * last_place)
    return Rounding(measured, np.maximum(measured, usual), MARGIN * mean)


class _Response(NamedTuple):
    largest: Array  # in each plane
    is_noticed: Array  # likewise
    mean: float


def _noise(probe: Probe, varying: Array) -> tuple[Array, float] | None:
    """Each plane's largest change under the least nudge of x that it notices, and the mean change
    under the least of all."""
    unit, image = epsilon(probe.host.dtype), widened(probe.image)
    if not unit:
        return None
    contrast = float(variations(image).max() / (magnitudes(image).max() or 1)) or 1
    # A sum over the image rounds differently only once each term has moved by several places.
    nudge = max(unit, min(unit * (4 if probe.is_image else 32), contrast * 2.0**-12))
    largest, rng = magnitudes(probe.base).max(), np.random.default_rng(0)
    together = PLANE if probe.is_image else None  # a vector's entries notice a nudge as one
    needed = _NOTICED * varying.sum(together, keepdims=True)

    def response(nudge: float) -> _Response | None:
        nudged = probe.with_image(image * (1 - nudge * rng.random(image.shape)))
        if nudged is None:
            return None
        changes = _changes(nudged, probe)
        changed = ((changes > 0) & varying).sum(together, keepdims=True)
        # More than this is no rounding but a jump, as over a threshold, unless x's terms cancel.
        jump = min(64 * nudge / contrast, 1 / 32) * largest
        changes = np.minimum(changes, max(jump, min(nudge, 1e-5) * magnitudes(image).max()))
        return _Response(changes.max(PLANE, keepdims=True), changed >= needed, changes.mean())

    trials = [response(nudge) for _ in range(2 if probe.is_image else 6)]
    if not all(trials):
        return None
    noise, is_noticed, mean = (np.max(each, 0) for each in zip(*filter(None, trials), strict=True))
    while not is_noticed.all() and (nudge := 4 * nudge) <= _LARGEST_NUDGE * contrast:
        if (larger := response(nudge)) is None:
            break
        noise = np.where(larger.is_noticed & ~is_noticed, np.maximum(noise, larger.largest), noise)
        is_noticed = is_noticed | larger.is_noticed
    return noise, float(mean)
