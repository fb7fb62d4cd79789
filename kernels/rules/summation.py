"""The order of summation. Every exact kernel on every device follows it.

An output's taps are taken by channel, then kernel column, then kernel row. They are cut into
partial sums, each a chain of fused multiply-adds that starts from zero. The partial sums are added
in order, then the bias (zero if there is none). Only the weight's shape decides the cuts.

A large kernel is summed in more than the result's precision, so that an FFT can find the same bits:
in float64, or in one compensated chain. docs/large-kernels.md bounds the error of each.
"""

from typing import NamedTuple

from ..ir.trace import Cell, Value, fma, select

PARTIAL_TAPS = 128
SMALL_AREA = 256
THINNEST_BROAD_SIDE = 8
LARGE_AREA = 384
# Beyond either, a float64 sum errs too much for an FFT to tell how it rounds to float32.
VAST_AREA, VAST_HEIGHT = 128 * 128, 2048
# A transform spreads each value's rounding error over its tile. So from this magnitude on, where
# files keep their fill values, every algorithm sums a value's windows directly.
HUGE = 1e30


class Partial(NamedTuple):
    """The extent of a partial sum: several whole channels, or some columns of one."""

    channels: int
    columns: int


def is_broad(height: int, width: int) -> bool:
    """Whether each kernel column is a partial sum of its own, in float64."""
    return height * width > SMALL_AREA and min(height, width) >= THINNEST_BROAD_SIDE


def is_large(height: int, width: int) -> bool:
    """Whether the sum is made in float64."""
    return is_broad(height, width) or height * width > LARGE_AREA


def is_compensated(height: int, width: int, size: int) -> bool:
    """Whether a result whose precision has `size` bytes is one compensated chain."""
    if size == 8:
        return is_large(height, width)
    return height * width > VAST_AREA or height > VAST_HEIGHT


def partial_sum(channels: int, height: int, width: int, is_compensated: bool) -> Partial:
    if is_compensated:
        return Partial(channels, width)
    if is_broad(height, width):
        return Partial(1, 1)
    if height * width > SMALL_AREA:
        return Partial(1, min(width, max(1, PARTIAL_TAPS // height)))
    return Partial(max(1, PARTIAL_TAPS // (height * width)), width)


def compensated_step(high: Value, low: Value, x: Value, weight: Value) -> tuple[Value, Value]:
    """Add a product to the sum `high + low`. The new `high` is the new sum, rounded.

    A product of zero changes nothing, so a kernel may leave it out.
    """
    rough = high + x * weight
    added = rough - high
    low += (high - (rough - added)) + fma(x, weight, -added)  # what `rough` lacks of each
    low = select(low.equals(low), low, 0)  # an infinite sum stays infinite
    high = rough + low
    return high, low - (high - rough)


class Chain:
    """A partial sum in registers."""

    def __init__(self, zero: Value, is_compensated: bool) -> None:
        self._high, self._low = Cell(zero), Cell(zero) if is_compensated else None

    @property
    def value(self) -> Value:
        return self._high.value

    def add(self, x: Value, weight: Value) -> None:
        high, low = self._high, self._low
        if low:
            high.value, low.value = compensated_step(high.value, low.value, x, weight)
        else:
            high.value = fma(x, weight, high.value)

    def restart(self) -> None:
        for cell in filter(None, (self._high, self._low)):
            cell.value = cell.value.like(0)
