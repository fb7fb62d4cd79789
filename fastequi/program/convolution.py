"""The step "convolution", whose operands are x, a weight, perhaps a bias, and the result.

Other operations are built from it, with parts of the caller's weight or with constant ones.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..kernels.rules.axes import Axes
from ..kernels.rules.structure import LEAST_AREA
from ..problem import dtypes, stacks
from ..problem.arrays import Array, Spec, View, c_strides
from ..problem.convolution import Problem, describe
from ..problem.dtypes import Types
from ..problem.geometry import window
from ..problem.options import Options, convolution_options, parse_options
from .planes import on_planes
from .steps import Call, Constant, Operand, Program, Step

_ONE = Operand(Constant(np.ones((1, 1), np.float32)))
PLAIN = parse_options()


def convolution(call: Call, *arguments: Any, rank: int = 2) -> Program:
    """`arguments` are those of `parse_options`."""
    problem, repeats = whole_problem(call, convolution_options(rank, *arguments))
    result = Spec(problem.out_shape, problem.out.dtype)
    problem = replace(problem, reuses_weights=call.keeps_weights, finds_structure=True)
    step = Step("convolution", on_planes(problem), call.operands(result))
    return Program(call, problem, result, [step], repeats)


def whole_problem(call: Call, options: Options) -> tuple[Problem, stacks.Repeats]:
    if options.nan_policy == "omit":  # only an exact sum is surely zero where no cell is valid
        options = options._replace(exact=True)

    def batch(x: Spec, out: Spec | None) -> Problem:
        return describe(x, *call.weight_and_bias, options, out, call.channels_last)

    problem, repeats = stacks.described(
        batch, call.inputs[0], call.out, options.rank, call.channels_last
    )
    if options.nan_policy == "omit" and problem.types.is_complex:
        raise TypeError(
            "nan_policy='omit' needs real x, weight, bias and fill; filter x.real and x.imag, "
            "each with NaN wherever a cell is missing"
        )
    return problem, repeats


def has_one_real_input(problem: Problem) -> bool:
    return problem.inputs == 1 and not problem.types.is_complex


def structure_counts(problem: Problem) -> bool:
    """Whether `conv2d`'s order of summation follows the weight's values, and not just its shape."""
    return has_one_real_input(problem) and problem.area >= LEAST_AREA


class TapSubset(NamedTuple):
    """A step's details, if it takes some taps of a weight whose channel axes are swapped."""

    rows: range
    columns: range
    # Each shift of those rows and columns gives every output channel one more after it.
    shifts: tuple[tuple[int, int], ...] = ((0, 0),)

    def view(self, weight: Any, groups: int) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """The offset, shape and strides of (groups, outputs, inputs, rows, columns) in `weight`."""
        inputs, outputs = weight.shape[:2] if len(weight.shape) == 4 else (groups := 1, 1)
        strides = Axes(
            *(0, 0, *(weight.strides or c_strides(weight.shape, weight.dtype.itemsize)))[-4:]
        )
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


def working_types(types: Types, reads_complex: bool) -> Types:
    """The types of a step whose result another step will read."""
    kept = np.result_type(types.precision, np.complex64) if types.is_complex else types.precision
    return Types(types.precision, reads_complex, kept, kept)


def step_options(whole: Problem, is_last: bool) -> Options:
    """Slides hold the geometry of a step, so these only say how to compute and finish it."""
    kept = ("exact", *(("activation", "slope") if is_last else ()))
    return PLAIN._replace(**{name: getattr(whole.options, name) for name in kept})


def copying(
    whole: Problem, x: View, operands: tuple[Operand, ...], corner: Sequence[int] = (0, 0)
) -> Step:
    """Crop `x` from `corner`, and finish it into `whole.out` as `whole` says.

    The operands are x, perhaps a bias, and the result.
    """
    out = whole.out
    problem = Problem(
        x=x,
        out=out,
        out_shape=out.shape,
        slides=tuple(map(window, x.shape[2:], corner, out.shape[2:])),
        groups=out.shape.channels,
        shares_kernel=True,
        bias_per_channel=whole.bias_per_channel,
        types=whole.types._replace(reads_complex=dtypes.kind(x.dtype) == "c"),
        options=whole.options,
    )
    return Step("convolution", problem, (operands[0], _ONE, *operands[1:]))


def blanking(whole: Problem, operands: tuple[Operand, ...]) -> Step:
    """`copying` from zeros. It reads only padding, so any array will do as its x."""
    nothing = View(Axes(*whole.out.shape[:2], 1, 1), Axes(0, 0, 0, 0), whole.types.precision)
    return copying(whole, nothing, operands, (1, 1))
