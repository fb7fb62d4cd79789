"""Measure how far the output of a shifted input is from where it should be."""

import itertools
from typing import NamedTuple

import numpy as np

from ..problem.arrays import Array
from ..problem.options import Pair
from .numerics import gaps_between
from .probe import Probe

_LARGEST_STRIDE = 64


class AxisMotion(NamedTuple):
    """Along one axis, `stride` input cells move the output by `step` cells."""

    axis: int
    stride: int
    step: int
    size: int  # of the input
    outputs: int

    def sources(self, shift: int) -> tuple[Array, Array]:
        """Which cell of f(x) each output should now hold, and whether there is one.

        There is none for a cell that crossed the edge and fell in a cropped margin, or between the
        grid's points. It is compared with a plain circular shift.
        """
        direct = np.arange(self.outputs) - shift // self.stride * self.step
        period = 0 if self.size % self.stride else self.size // self.stride * self.step
        sources = direct + period * (direct < 0) - period * (direct >= self.outputs)
        exists = (sources >= 0) & (sources < self.outputs)
        return np.where(exists, sources, direct % self.outputs), exists

    def depths(self, shift: int) -> Array:
        """Each output's distance from an edge, before or after the shift; -1 with no source."""
        sources, exists = self.sources(shift)
        if shift == 0 or self.outputs == 1:
            return np.full(self.outputs, self.outputs)  # nothing crosses these edges
        inward = np.minimum(np.arange(self.outputs), np.arange(self.outputs)[::-1])
        return np.where(exists, np.minimum(inward, inward[sources]), -1)


Motions = tuple[AxisMotion, AxisMotion]


def along(axis: int, cells: int) -> Pair:
    return (0, cells) if axis else (cells, 0)


class Errors(NamedTuple):
    """At each pixel of an image, or each entry of a vector, over the samples and the channels."""

    largest: Array  # in the output's variation
    mean: Array  # likewise
    excess: Array  # the largest, in tolerances

    @property
    def is_real(self) -> Array:
        return self.excess > 1

    def real_lines(self, axis: int) -> Array:
        """Which rows, or which columns, hold a real error."""
        return self.excess.max(1 - axis) > 1


class Meter(NamedTuple):
    """A probe, what to try on it, and how much of an error counts as rounding."""

    probe: Probe
    scale: float  # the output's variation
    shifts: list[Pair] | None  # None leaves these and the stride to the checker
    stride: Pair | None
    tolerance: Array | float = 0  # for each plane, or for all
    is_given: bool = True  # whether the tolerance is no estimate, and so not to be improved on

    @property
    def rtol(self) -> float:
        return float(np.max(self.tolerance)) / self.scale

    def sizes(self, axis: int) -> Pair:
        """Of the input and of the output."""
        return self.probe.size[axis], self.probe.base.shape[2 + axis]

    def motion(self, axis: int, stride: int = 1, step: int = 0) -> AxisMotion:
        size, outputs = self.sizes(axis)
        return AxisMotion(axis=axis, stride=stride, step=step, size=size, outputs=outputs)

    def strides(self, axis: int) -> range:
        """Those that `f` may have."""
        if self.stride:
            return range(self.stride[axis], self.stride[axis] + 1)
        return range(1, min(max(self.probe.size[axis] // 2, 1), _LARGEST_STRIDE) + 1)

    def change(self, shift: Pair) -> Errors:
        """The errors of an output that should not move."""
        return self._errors(gaps_between(self.probe.output(shift), self.probe.base))

    def error_map(self, shift: Pair, motions: Motions) -> Errors:
        """The errors at each output pixel. Between multiples of the stride, each sample is
        compared with whichever neighbouring multiple suits it best."""
        y, base = self.probe.output(shift), self.probe.base
        neighbours = (
            {cells - cells % motion.stride, cells + -cells % motion.stride}
            for cells, motion in zip(shift, motions, strict=True)
        )
        best = None
        for down, right in itertools.product(*neighbours):
            moved = base.take(motions[0].sources(down)[0], 2).take(motions[1].sources(right)[0], 3)
            gaps = gaps_between(y, moved)
            if best is not None:
                new, old = (np.minimum(g.max(1), self.scale).sum((1, 2)) for g in (gaps, best))
                gaps[new >= old] = best[new >= old]
            best = gaps
        assert best is not None
        return self._errors(best)

    def errors_along(self, motion: AxisMotion, cells: int) -> Errors:
        """`error_map` for a shift along one axis."""
        motions = (self.motion(0), motion) if motion.axis else (motion, self.motion(1))
        return self.error_map(along(motion.axis, cells), motions)

    def _errors(self, gaps: Array) -> Errors:
        axes, tiny = (0, 1) if self.probe.is_image else 0, np.finfo(float).smallest_subnormal
        largest = gaps.max(axes)
        if not largest.any():
            return Errors(largest, largest, largest)
        excess = np.where(gaps > 0, gaps / self.tolerance, 0).max(axes)
        shares = np.where(largest > 0, np.maximum(largest / self.scale, tiny), 0)
        return Errors(shares, gaps.mean(axes) / self.scale, excess)
