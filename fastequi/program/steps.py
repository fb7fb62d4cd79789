"""A gradient as a list of steps that either device can run. Most are plain convolutions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels.rules.axes import Axes
from ..kernels.rules.folding import Addition
from ..problem import dtypes
from ..problem.arrays import Array, Spec, View
from ..problem.convolution import Problem
from ..problem.dtypes import Types
from ..problem.geometry import Slide
from ..problem.options import Options, parse_options

# The arrays that steps read and write. The buffers follow.
INPUT, GRAD_OUTPUT, OUT, FIRST_BUFFER = range(4)
ONE = np.ones((1, 1), np.float32)
_PLAIN = parse_options()


class Taps(NamedTuple):
    """Some rows and columns of the caller's weight, with its two channel axes swapped."""

    rows: range
    columns: range
    # Each shift of those rows and columns gives every output channel one more after it.
    shifts: tuple[tuple[int, int], ...] = ((0, 0),)

    def view(self, weight: Any, groups: int) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """The offset, shape and strides of (groups, outputs, inputs, rows, columns) in `weight`."""
        inputs, outputs = weight.shape[:2] if len(weight.shape) == 4 else (groups := 1, 1)
        strides = Axes(*(0, 0, *weight.strides)[-4:])
        return (
            self.rows.start * strides.rows + self.columns.start * strides.columns,
            (groups, outputs, inputs // groups, len(self.rows), len(self.columns)),
            (
                inputs // groups * strides[0], strides[1], strides[0],
                self.rows.step * strides.rows, self.columns.step * strides.columns,
            ),
        )  # fmt: skip

    def of(self, weight: Array, groups: int) -> Array:
        """The same as a weight of its own, for a plain convolution."""
        rows, columns = np.array(self.shifts).T[:, :, None, None]
        part = weight[..., rows + np.array(self.rows)[:, None], columns + np.array(self.columns)]
        if weight.ndim == 2:
            return part[0] if len(part) == 1 else np.tile(part[:, None], (groups, 1, 1, 1))
        part = part.reshape(groups, len(weight) // groups, -1, *part.shape[3:]).swapaxes(1, 2)
        return part.reshape(-1, *part.shape[2:])


class Piece(NamedTuple):
    problem: Problem
    weight: Taps | Array
    has_bias: bool = False
    offset: int = 0  # of its result in the target, in bytes


class Convolutions(NamedTuple):
    """Pieces that read one array and write disjoint parts of another."""

    source: int
    target: int
    pieces: list[Piece]
    whole: Any = None  # a `phases.Weave`, if they are all the phases of one rectangle


class Folding(NamedTuple):
    """Additions to make in order, from the first buffer, in each plane of (images, channels)."""

    additions: list[Addition]
    planes: tuple[int, int]
    size: int  # of a real value


class Summing(NamedTuple):
    """Fill one array of `real_shape` for each split of the pixels."""

    target: int
    sums: Any  # the device's own plan, with a number of `splits`


class Program(NamedTuple):
    result: Spec
    steps: list[Convolutions | Folding | Summing]
    buffers: list[int]  # bytes in each


def real_shape(problem: Problem) -> Axes:
    """A weight's shape with a row and a column for each part of a complex channel."""
    outputs = problem.out.shape.channels * (1 + (problem.out.dtype.kind == "c"))
    return Axes(outputs, problem.inputs, problem.rows.taps, problem.columns.taps)


def window(
    size: int,
    first: int,
    outputs: int,
    taps: int = 1,
    stride: int = 1,
    dilation: int = 1,
    mode: str = "constant",
) -> Slide:
    """A window that starts at cell `first` of `size`. Its padding is negative where it crops."""
    end = first + (outputs - 1) * stride + (taps - 1) * dilation + 1
    return Slide(size, taps, stride, dilation, -first, end - size, mode, 0.0)


def pointwise(size: int) -> Slide:
    return window(size, 0, size)


def working_types(types: Types, reads_complex: bool) -> Types:
    """The types of a step whose result another step will read."""
    kept = np.result_type(types.precision, np.complex64) if types.is_complex else types.precision
    return Types(types.precision, reads_complex, kept, kept)


def step_options(options: Options, is_last: bool) -> Options:
    """Slides hold the geometry of a step, so these only say how to compute and finish it."""
    kept = ("exact", *(("activation", "slope") if is_last else ()))
    return _PLAIN._replace(**{name: getattr(options, name) for name in kept})


def copying(
    x: View,
    out: View,
    corner: Sequence[int],
    types: Types,
    options: Options,
    bias_per_channel: bool = False,
) -> Problem:
    """With the weight `ONE`: crop `x` from `corner`, add a bias, and finish into `out`."""
    rows, columns = (window(*axis) for axis in zip(x.shape[2:], corner, out.shape[2:], strict=True))
    types = types._replace(reads_complex=dtypes.kind(x.dtype) == "c")
    return Problem(
        x,
        out,
        out.shape,
        (rows, columns),
        out.shape.channels,
        True,
        bias_per_channel,
        types,
        options,
    )


def blanking(out: View, types: Types, options: Options, bias_per_channel: bool = False) -> Problem:
    """`copying` from zeros. It reads only padding, so any array will do as its input."""
    nothing = View(Axes(*out.shape[:2], 1, 1), Axes(0, 0, 0, 0), types.precision)
    return copying(nothing, out, (1, 1), types, options, bias_per_channel)
