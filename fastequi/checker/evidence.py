"""The measurements behind a verdict, from which it is weighed, worded and drawn."""

from typing import NamedTuple

import numpy as np

from ..problem.arrays import Array
from ..problem.options import Pair

# Rounding differs by less than these factors between shifts, and between rows or columns.
_ACROSS_SHIFTS, _ACROSS_LINES = 4, 16


class Evidence(NamedTuple):
    size: Pair  # of the input
    output: Array  # f(x), as (samples, channels, rows, columns)
    shift: Pair  # the one that shows the cause best
    error_map: Array  # for that shift
    residue: float  # the largest error where the verdict allows none
    interior_errors: dict[Pair, float]  # clear of the border, if the verdict is "interior"
    means: dict[Pair, Array]  # of each row and column where the verdict allows no error

    @property
    def is_image(self) -> bool:
        return self.output.shape[2:] != (1, 1)

    @property
    def mean_error(self) -> float:
        """Of the worst shift, where the verdict allows none."""
        return max((float(means.mean()) for means in self.means.values()), default=0)

    def is_even(self, farthest: int) -> bool:
        """Whether the errors that the verdict lets pass favour no shift and no place."""
        lines = [means for shift, means in self.means.items() if max(map(abs, shift)) <= farthest]
        usual = [np.median(means) for means in lines]
        return bool(
            lines
            and max(usual) <= _ACROSS_SHIFTS * min(usual)
            and max(map(np.max, lines)) <= _ACROSS_LINES * max(usual)
        )
