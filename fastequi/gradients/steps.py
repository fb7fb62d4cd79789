"""What the gradients are made of. Most steps are plain convolutions; a device supplies the rest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .. import dtypes
from ..arrays import Array
from ..dtypes import DType, Types
from ..geometry import Slide
from ..kernels.cpu.copy import Axes
from ..kernels.folding import Addition
from ..options import Options, parse_options
from ..problem import Problem, View
from ..schedule import Schedule

Run = Callable[[Any, Any, Any], None]
ONE = np.ones((1, 1), np.float32)
_PLAIN = parse_options()


class Sums(NamedTuple):
    """`run(x, grad_output, sums)` fills `splits` arrays of `real_shape`, which add up to the whole."""

    splits: int
    run: Run
    keep_alive: Any


class Device(Protocol):
    def empty(self, size: int) -> Any:
        """Bytes that last for one call."""

    def convolve(self, problem: Problem) -> Schedule: ...

    def together(self, schedules: Sequence[Schedule], offsets: Sequence[int]) -> "Together":
        """Run schedules that read one array, and write disjoint parts of another."""

    def fold(self, additions: Sequence[Addition], planes: tuple[int, int], precision: DType) -> Run:
        """`run(buffer, unused, out)` makes the additions in order, in (images, channels) planes."""

    def regroup(self, weight: Array, precision: DType) -> Array:
        """A view of a weight, (groups, outputs, inputs, rows, columns), with groups merged."""

    def weight_sums(self, problem: Problem) -> Sums:
        """`problem.out` stands for the output's gradient."""


class Together(NamedTuple):
    bundle: Callable[[list[Any]], Any]  # of each schedule's prepared weights
    run: Run  # of x, the bundle and out
    keep_alive: Any = None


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
    kept = ("exact", "device", *(("activation", "slope") if is_last else ()))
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
        x, out, out.shape, rows, columns, out.shape.channels, True, bias_per_channel, types, options
    )


def blanking(out: View, types: Types, options: Options, bias_per_channel: bool = False) -> Problem:
    """`copying` from zeros. It reads only padding, so any array will do as its input."""
    nothing = View(Axes(*out.shape[:2], 1, 1), Axes(0, 0, 0, 0), types.precision)
    return copying(nothing, out, (1, 1), types, options, bias_per_channel)
