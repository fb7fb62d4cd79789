"""Compare outputs, and find how far the output moves when the input does."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..options import Pair
from .probe import Probe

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


def largest_magnitude(y: Array) -> float:
    wide = widened(y)
    return float(np.max(abs(wide), initial=0, where=np.isfinite(wide)))


def differs(a: Array, b: Array) -> Array:
    """Where two arrays are not equal. NaN equals NaN."""
    return (a != b) & ((a == a) | (b == b))


def _wide_type(y: Array) -> type:
    return complex if y.dtype.kind == "c" else float


def widened(y: Array) -> Array:
    return y.astype(_wide_type(y), copy=False)


class Meter:
    """Measures a probe's errors, as shares of its output's largest value."""

    def __init__(self, probe: Probe, rtol: float) -> None:
        self.probe, self.rtol = probe, rtol
        self.scale = largest_magnitude(probe.base) or 1.0

    def errors(self, y: Array, expected: Array, axes: Any = None) -> Array:
        """The largest along `axes`: zero only if all are equal, infinite if just one is finite."""
        with np.errstate(all="ignore"):
            unequal = (y != expected).any(axes)
            if not unequal.any():
                return np.zeros(unequal.shape)
            gaps = np.subtract(y, expected, dtype=_wide_type(y))
            gaps = abs(gaps) if gaps.dtype.kind == "c" else np.abs(gaps, out=gaps)
            largest = gaps.max(axes)
            if np.isnan(largest).any():
                cells = differs(y, expected)
                gaps = np.where(cells, np.fmin(gaps, np.inf), 0)
                unequal, largest = cells.any(axes), gaps.max(axes)
            sizes = np.maximum(largest / self.scale, np.finfo(float).tiny)
            return np.where(unequal, sizes, 0)

    def change(self, shift: Pair) -> Array:
        """The map of errors for an output that should not move."""
        return self.errors(self.probe.output(shift), self.probe.base, (0, 1))

    def error_map(self, shift: Pair, motions: tuple[Motion, Motion]) -> Array:
        """The errors at each output pixel. Between multiples of the stride, each sample is
        compared with whichever neighbouring multiple suits it best."""
        y, base = self.probe.output(shift), self.probe.base
        neighbours = (
            {cells - cells % motion.stride, cells + -cells % motion.stride}
            for cells, motion in zip(shift, motions, strict=True)
        )
        maps = []
        for down, right in itertools.product(*neighbours):
            moved = base.take(motions[0].sources(down)[0], 2).take(motions[1].sources(right)[0], 3)
            maps.append(self.errors(y, moved, 1))
        errors = np.stack(maps)
        best = np.minimum(errors, 1).sum((2, 3)).argmin(0)
        return errors[best, np.arange(len(y))].max(0)

    def still(self, axis: int) -> Motion:
        return Motion(1, 0, self.probe.size[axis], self.probe.base.shape[2 + axis])

    def strides(self, axis: int, given: Pair | None) -> range:
        if given:
            return range(given[axis], given[axis] + 1)
        return range(1, min(max(self.probe.size[axis] // 2, 1), _LARGEST_STRIDE) + 1)

    def refuse_repeats(self, axis: int, cells: int) -> None:
        image = self.probe.image
        if (
            cells < self.probe.size[axis]
            and not differs(image, np.roll(image, cells, 2 + axis)).any()
        ):
            name = ("rows", "columns")[axis]
            pattern = f"repeats every {cells} {name}" if cells > 1 else f"has identical {name}"
            raise ValueError(f"x {pattern}, so shifting it shows nothing; try random noise")

    def period(self, axis: int, given: Pair | None) -> int | None:
        """The least shift along an axis whose multiples leave the output as it is."""
        for stride in self.strides(axis, given):
            self.refuse_repeats(axis, stride)
            if all(self.change(along(axis, k * stride)).max() <= self.rtol for k in (1, -1, 2)):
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
                self.refuse_repeats(axis, stride)
                yield stride, outputs * stride // size
        for stride in self.strides(axis, given):
            self.refuse_repeats(axis, stride)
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
        motions = (self.still(0), motion) if axis else (motion, self.still(1))
        border = 0
        for cells in (motion.stride, -motion.stride, 2 * motion.stride):
            if abs(cells) < motion.size:
                wrong = self.error_map(along(axis, cells), motions).max(1 - axis) > self.rtol
                border = max(border, motion.depths(cells)[wrong].max(initial=-1) + 1)
                if not self.has_evidence(axis, motion, border):
                    return False
        return True

    def has_evidence(self, axis: int, motion: Motion, border: int) -> bool:
        """Whether one stride changes anything clear of the border, so that a match there counts."""
        if motion.step == 0:
            return True
        changed = self.change(along(axis, motion.stride)).max(1 - axis) > self.rtol
        return bool(changed[motion.depths(motion.stride) >= border].any())
