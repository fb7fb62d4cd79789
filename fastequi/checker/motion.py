"""Compare outputs, and find how far the output moves when the input does."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..problem.arrays import Array
from ..problem.options import Pair
from .probe import Probe, differs, wide_type, widened

_LARGEST_STRIDE = 64
_CANDIDATES = 3


class Motion(NamedTuple):
    """Along one axis, `stride` input cells move the output by `step` cells."""

    stride: int
    step: int
    size: int
    outputs: int

    def sources(self, shift: int) -> tuple[Array, Array]:
        """Which cell of f(x) each output should now hold, and whether there is one.

        There is none for a cell that crossed the edge and fell in a cropped margin, or between the
        grid's points. It is compared with a plain circular shift.
        """
        direct = np.arange(self.outputs) - shift // self.stride * self.step
        period = 0 if self.size % self.stride else self.size // self.stride * self.step
        sources = direct + period * np.where(direct < 0, 1, -1 * (direct >= self.outputs))
        exists = (sources >= 0) & (sources < self.outputs)
        return np.where(exists, sources, direct % self.outputs), exists

    def depths(self, shift: int) -> Array:
        """Each output's distance from an edge, before or after the shift; -1 with no source."""
        sources, exists = self.sources(shift)
        if shift == 0 or self.outputs == 1:
            return np.full(self.outputs, self.outputs)  # nothing crosses these edges
        inward = np.minimum(np.arange(self.outputs), np.arange(self.outputs)[::-1])
        return np.where(exists, np.minimum(inward, inward[sources]), -1)


def along(axis: int, cells: int) -> Pair:
    return (0, cells) if axis else (cells, 0)


def guessed(still: Motion, stride: int | None) -> Motion:
    """Where no shift showed a motion, the shapes' ratio is all there is to measure errors by."""
    stride = stride or max(1, round(still.size / still.outputs))
    return still._replace(stride=stride, step=max(1, round(stride * still.outputs / still.size)))


def gaps_between(y: Array, expected: Array) -> Array:
    """Zero only where the two are equal, and infinite where just one is finite."""
    with np.errstate(all="ignore"):
        gaps = abs(np.subtract(y, expected, dtype=wide_type(y)))
        if y.dtype.kind in "iu":  # the widest have more digits than a float
            return np.maximum(gaps, y != expected)
        if np.isnan(gaps).any():
            return np.where(differs(y, expected), np.fmin(gaps, np.inf), 0)
    return gaps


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


class Meter:
    """Measures a probe's errors. Those up to each plane's `tolerance` count as rounding."""

    def __init__(self, probe: Probe, scale: float, tolerance: Any, is_given: bool = False) -> None:
        self.probe, self.scale, self.tolerance = probe, scale, tolerance
        self.is_given = is_given  # by the caller, and so not to be improved on
        self.rtol = float(np.max(tolerance)) / scale

    def _errors(self, gaps: Array) -> Errors:
        axes, tiny = (0, 1) if self.probe.is_image else 0, np.finfo(float).smallest_subnormal
        largest = gaps.max(axes)
        if not largest.any():
            return Errors(largest, largest, largest)
        with np.errstate(all="ignore"):
            excess = np.where(gaps > 0, gaps / self.tolerance, 0).max(axes)
            shares = np.where(largest > 0, np.maximum(largest / self.scale, tiny), 0)
            return Errors(shares, gaps.mean(axes) / self.scale, excess)

    def change(self, shift: Pair) -> Errors:
        """The errors of an output that should not move."""
        return self._errors(gaps_between(self.probe.output(shift), self.probe.base))

    def error_map(self, shift: Pair, motions: tuple[Motion, Motion]) -> Errors:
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

    def moving(self, axis: int, motion: Motion) -> tuple[Motion, Motion]:
        """The motions for shifts along one axis."""
        return (self.still(0), motion) if axis else (motion, self.still(1))

    def still(self, axis: int) -> Motion:
        return Motion(1, 0, self.probe.size[axis], self.probe.base.shape[2 + axis])

    def strides(self, axis: int, given: Pair | None) -> range:
        if given:
            return range(given[axis], given[axis] + 1)
        return range(1, min(max(self.probe.size[axis] // 2, 1), _LARGEST_STRIDE) + 1)

    def period(self, axis: int, given: Pair | None) -> int | None:
        """The least shift along an axis whose multiples leave the output as it is."""
        for stride in self.strides(axis, given):
            self.probe.refuse_repeats(axis, stride)
            if not any(self.change(along(axis, k * stride)).is_real.any() for k in (1, -1, 2)):
                return stride
        return None

    def motion(self, axis: int, given: Pair | None) -> Motion | None:
        """The least stride along an axis for which some of the output moves with the input."""
        still = self.still(axis)
        if still.size == 1:
            return still
        if still.outputs == 1:
            period = self.period(axis, given)
            return still._replace(stride=period) if period else None
        for stride, step in self._candidates(axis, given):
            motion = still._replace(stride=stride, step=step)
            # Half a turn is its own inverse, so even a mirror follows it.
            if (step == 1 or 2 * stride != still.size) and self._holds_inside(axis, motion):
                return motion
        return None

    def _candidates(self, axis: int, given: Pair | None) -> Iterator[Pair]:
        """Strides and steps to try. Those that fit the shapes go first, because under polyphase
        sampling a stride near the true one can fit a few shifts by chance."""
        _, _, size, outputs = self.still(axis)
        for stride in self.strides(axis, given):
            if size % stride == 0 and outputs * stride % size == 0:
                self.probe.refuse_repeats(axis, stride)
                yield stride, outputs * stride // size
        for stride in self.strides(axis, given):
            self.probe.refuse_repeats(axis, stride)
            yield from ((stride, step) for step in self._likely_steps(axis, stride))

    def _lines(self, y: Array, axis: int) -> Array:
        """Each row or column of an output as one number: its projection on a random direction."""
        cells = np.moveaxis(np.where(np.isfinite(y), widened(y), 0), 2 + axis, 0)
        weights = np.random.default_rng(0).standard_normal(cells[0].size)
        weights /= np.sqrt(np.square(weights).sum())
        return (cells.reshape(len(cells), -1) / self.scale * weights).sum(1)

    @functools.cached_property
    def _base_lines(self) -> list[Array]:
        return [self._lines(self.probe.base, axis) for axis in (0, 1)]

    def _likely_steps(self, axis: int, stride: int) -> list[int]:
        """The steps by which most lines of the output have moved."""
        base, moved = (
            self._base_lines[axis],
            self._lines(self.probe.output(along(axis, stride)), axis),
        )
        steps, noise = np.arange(1, len(base) // 2 + 1), self.rtol + 1e-14
        deepest = (len(base) - 1 + steps) // 2  # the line that a border would reach last
        possible = steps[abs(moved[deepest] - base[deepest - steps]) <= 4 * noise].tolist()

        def mismatch(step: int) -> float:
            return float(np.log(abs(moved - np.roll(base, step)) + noise).sum())

        return sorted(possible, key=mismatch)[:_CANDIDATES]

    def _holds_inside(self, axis: int, motion: Motion) -> bool:
        motions, border = self.moving(axis, motion), 0
        for cells in (motion.stride, -motion.stride, 2 * motion.stride):
            if abs(cells) < motion.size:
                wrong = self.error_map(along(axis, cells), motions).real_lines(axis)
                border = max(border, motion.depths(cells)[wrong].max(initial=-1) + 1)
                if not self.has_evidence(axis, motion, border):
                    return False
        return True

    def has_evidence(self, axis: int, motion: Motion, border: int) -> bool:
        """Whether one stride changes anything clear of the border, so that a match there counts."""
        if motion.step == 0:
            return True
        changed = self.change(along(axis, motion.stride)).real_lines(axis)
        return bool(changed[motion.depths(motion.stride) >= border].any())
