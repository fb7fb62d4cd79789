"""What every filter comes down to: a few terms, each a few convolutions in turn.

The grouping depends only on the arguments, never on the input's shape or strides. That is what
carries the engine's exactness over to crops, layouts and chunks.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..problem.arrays import Array

_MOST_AXES = 3  # of one convolution
_LARGEST_OUTER_PRODUCT = 1 << 16  # cells; filters are cached, and two long passes are as quick
_TOLERANCE = 8 * np.finfo(float).eps  # the engine's own, for a separable kernel


class Window(NamedTuple):
    """A term's extent along one axis, and the padding that it needs."""

    taps: int = 1
    before: int = 0
    after: int = 0
    mode: str = "constant"

    def outputs(self, size: int) -> int:
        return self.before + size + self.after - self.taps + 1


@dataclass(frozen=True, eq=False)
class Kernel:
    """The weights of one correlation, along some of the input's axes in ascending order."""

    axes: tuple[int, ...]
    weights: Array

    @functools.cached_property
    def footprint(self) -> "Kernel":
        return Kernel(self.axes, (self.weights != 0).astype(float))

    @functools.cached_property
    def signs(self) -> "Kernel":
        return Kernel(self.axes, np.sign(self.weights))


class Term(NamedTuple):
    """Kernels that are applied in turn. No two share an axis."""

    kernels: tuple[Kernel, ...]
    fills: tuple[complex, ...]  # what each kernel's input is padded with, under "constant"
    windows: tuple[Window, ...]  # one for each of the input's axes
    has_holes: bool = False  # zero weights that lie outside the window

    @property
    def is_complex(self) -> bool:
        return any(kernel.weights.dtype.kind == "c" for kernel in self.kernels)

    def with_kernels(self, kernels: Sequence[Kernel], fill: complex) -> "Term":
        """The same windows under the outer product of `kernels`, on input padded with `fill`."""
        fills = [fill]
        for kernel in kernels[:-1]:
            fills.append(fills[-1] * kernel.weights.sum().item())
        return Term(tuple(kernels), tuple(fills), self.windows)


class Filter(NamedTuple):
    terms: tuple[Term, ...]
    is_magnitude: bool = False  # the root of the sum of the terms' squares, and not their sum


class Line(NamedTuple):
    """A correlation along one axis."""

    axis: int
    weights: Array
    before: int
    mode: str


def _windows(ndim: int, lines: Sequence[Line]) -> tuple[Window, ...]:
    windows = [Window()] * ndim
    for axis, weights, before, mode in lines:
        windows[axis] = Window(len(weights), before, len(weights) - 1 - before, mode)
    return tuple(windows)


def _fill(windows: Sequence[Window], cval: complex) -> complex:
    """Zero if no window reads it."""
    return cval if any(each.mode == "constant" and each.taps > 1 for each in windows) else 0.0


def separable(ndim: int, lines: Sequence[Line], cval: complex) -> Term:
    """One line after another, each on the last one's result padded with `cval`.

    Pairs of lines become one kernel, which the engine takes apart again in its cache.
    """
    windows = _windows(ndim, lines)
    fill = _fill(windows, cval)
    # Padding between two lines is the same as padding first, if the lines leave its value alone.
    lines_commute = fill == 0 or all(math.isclose(line.weights.sum().real, 1) for line in lines)
    left = sorted(lines, key=lambda line: line.axis) if lines_commute else list(lines)
    kernels: list[Kernel] = []
    while left:
        taken = [left.pop()]
        cells = len(left[-1].weights) * len(taken[0].weights) if left else math.inf
        if lines_commute and cells <= _LARGEST_OUTER_PRODUCT:
            taken.insert(0, left.pop())
        weights = functools.reduce(np.multiply.outer, [line.weights for line in taken])
        kernels.insert(0, Kernel(tuple(line.axis for line in taken), weights))
    return Term(tuple(kernels), (fill,) * len(kernels), windows)


def general(weights: Array, befores: Sequence[int], modes: Sequence[str], cval: complex) -> Term:
    """A correlation with `weights`, which have the input's axes. Their zeros are holes."""
    sides = zip(weights.shape, befores, modes, strict=True)
    windows = tuple(Window(taps, before, taps - 1 - before, mode) for taps, before, mode in sides)
    fill = _fill(windows, cval)
    axes = [axis for axis, taps in enumerate(weights.shape) if taps > 1] or [weights.ndim - 1]
    rest, kernels = weights.reshape([weights.shape[axis] for axis in axes]), []
    while rest.ndim > 2 and (factors := _first_axis_apart(rest, fill)):
        line, rest = factors
        kernels.append(Kernel((axes.pop(0),), line))
    if rest.ndim > _MOST_AXES:
        raise RuntimeError(
            f"weights of shape {weights.shape} span {rest.ndim} axes that cannot be separated, and "
            f"the limit is {_MOST_AXES}; use scipy.ndimage for these"
        )
    kernels.append(Kernel(tuple(axes), rest))
    term = Term((), (), windows).with_kernels(kernels, fill)
    return term._replace(has_holes=not weights.all())


def _first_axis_apart(weights: Array, fill: complex) -> tuple[Array, Array] | None:
    """A line and a kernel of one axis fewer, whose outer product is `weights`.

    The factors of integers are integers, so that sums of integers stay exact.
    """
    largest: Any = np.unravel_index(np.abs(weights).argmax(), weights.shape)
    if weights.dtype.kind == "c" or not 0 < abs(weights[largest]) < math.inf:
        return None
    line = weights[(slice(None), *largest[1:])]
    is_whole = abs(weights[largest]) < 2**53 and (weights == np.rint(weights)).all()
    line = line / (np.gcd.reduce(line.astype(np.int64)) if is_whole else weights[largest])
    rest = weights[largest[0]] / line[largest[0]]
    tolerance = 0 if is_whole else _TOLERANCE
    if not np.allclose(np.multiply.outer(line, rest), weights, tolerance, 0):
        return None
    # An infinite fill under weights of both signs is NaN, which the line's sum would hide.
    return None if np.isinf(fill) and line.min() < 0 < line.max() else (line, rest)
