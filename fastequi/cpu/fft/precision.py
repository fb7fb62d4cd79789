"""How far an FFT's estimate may lie from the defined sum. docs/large-kernels.md derives it."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ...kernels.cpu.fft.levels import MOST_LEVELS
from ...kernels.cpu.fft.settle import UNIT_ROUNDOFF
from ...kernels.rules.local import Filter
from ...problem.dtypes import DType
from ...problem.geometry import ceil_div
from .transforms import Points, rounding_units

_HIGHER_ORDERS = 1.01
_SPARE_BITS = 44  # that the deepest level of a compensated sum gains over the first
_NEAR_ZERO = 10  # the mean of 1 / |y| over noise of RMS 1, down to where every output fails


def order_error(shape: Filter) -> float:
    """The defined sum's error, over the sum of its terms' magnitudes."""
    if shape.is_compensated:
        roundings = (4 * shape.channels * shape.rows * shape.columns + 32) * UNIT_ROUNDOFF
    else:
        partials = shape.channels * ceil_div(shape.columns, shape.partial_columns)
        roundings = shape.rows * shape.partial_columns + partials + 2
    return _HIGHER_ORDERS * roundings * UNIT_ROUNDOFF


def transform_error(points: Points, inputs: int) -> float:
    """The error of a correlation through spectra, over the product of the two norms."""
    units = 3 * sum(map(rounding_units, points)) + inputs + 3 * MOST_LEVELS + 8
    return _HIGHER_ORDERS * units * UNIT_ROUNDOFF


def errors(points: Points, shape: Filter) -> tuple[float, ...]:
    """The fields of `Errors`."""
    outlier = 4 * UNIT_ROUNDOFF**2 if shape.is_compensated else 2 * UNIT_ROUNDOFF
    small = (_HIGHER_ORDERS * error for error in (outlier, UNIT_ROUNDOFF))
    return transform_error(points, shape.channels), order_error(shape), *small


class Slicing(NamedTuple):
    """The finest grids on which rounding recovers every level but the last."""

    levels: int  # at most
    ratio: float
    x_norm: float  # the largest, in units of the coarsest grid
    weight_norm: float


@functools.lru_cache(256)
def slicing(points: Points, shape: Filter) -> Slicing:
    error, is_compensated = transform_error(points, shape.channels), shape.is_compensated
    cells, taps = (shape.channels * n for n in (2 * math.prod(points), shape.rows * shape.columns))
    for bits in range(24, 0, -1):
        ratio = 2.0**-bits
        levels = min(1 + ceil_div(_SPARE_BITS, bits), MOST_LEVELS) if is_compensated else 2
        # A tail's values are at most half the grid before its own.
        x_tail, weight_tail = (math.sqrt(count) / (2 * ratio) for count in (cells, taps))
        room = 0.5 / (error * x_tail * weight_tail * (1 + ratio) ** 2)
        # With whole arrays `k` times as large, level 0 needs k**2 of that, and level l 2k + l - 1.
        k = min(math.sqrt(room), (room - (levels - 3)) / 2 if levels > 2 else math.inf)
        if k >= 1:
            break
    return Slicing(levels, ratio, k * x_tail, k * weight_tail)


def failures(points: Points, shape: Filter, levels: int, result: DType) -> float:
    """About what share of the outputs of noise fail the rounding test on so many levels."""
    _, ratio, x_norm, weight_norm = slicing(points, shape)
    sliced = ratio ** (levels - 1) / (x_norm * weight_norm)
    error = (sliced if levels > 1 else transform_error(points, shape.channels)) + order_error(shape)
    norms_over_rms = math.sqrt(2 * math.prod(points) * shape.channels)
    return float(_NEAR_ZERO * error * norms_over_rms / np.finfo(result).epsneg)
