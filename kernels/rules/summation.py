"""The order of summation. Every exact kernel on every device follows it.

An output's taps are taken by channel, then kernel column, then kernel row. They are cut into
partial sums, each a chain of fused multiply-adds that starts from zero. The partial sums are added
in order, then the bias (zero if there is none). Only the weight's shape decides the cuts.
"""

from typing import NamedTuple

PARTIAL_TAPS = 128
SMALL_AREA = 256
THINNEST_LARGE_SIDE = 8
# A transform spreads each value's rounding error over its tile. So from this magnitude on, where
# files keep their fill values, every algorithm sums a value's windows directly.
HUGE = 1e30


class Partial(NamedTuple):
    """The extent of a partial sum: several whole channels, or some columns of one."""

    channels: int
    columns: int


def is_large(height: int, width: int) -> bool:
    """Large kernels sum in float64 and round once, which an FFT can reproduce bit for bit."""
    return height * width > SMALL_AREA and min(height, width) >= THINNEST_LARGE_SIDE


def partial_sum(height: int, width: int) -> Partial:
    if is_large(height, width):
        return Partial(1, 1)  # a column to a lane, so one pixel's sum vectorises
    if height * width > SMALL_AREA:
        return Partial(1, min(width, max(1, PARTIAL_TAPS // height)))
    return Partial(max(1, PARTIAL_TAPS // (height * width)), width)
