"""A weight and a bias as contiguous real arrays in a problem's precision, made by NumPy."""

from typing import Any

import numpy as np

from .arrays import Array
from .convolution import Problem

_TURNED: dict[int, Any] = {rank: (..., *[slice(None, None, -1)] * rank) for rank in (1, 2, 3)}
_NO_BIAS = np.zeros(1)  # zero in either precision


def as_applied(problem: Problem, weight: Array) -> Array:
    """Flipped if it is to be, and with two spatial axes, as `program.planes` has the problem."""
    depth = problem.x.depth and weight.ndim % 2 == 1  # a transpose's has been derived already
    is_signal = weight.ndim % 2 == 1 and not depth
    if problem.options.flip:
        weight = weight[_TURNED[2 + bool(depth) - is_signal]]
    if depth:
        outputs = problem.out.shape.channels
        weight = (
            np.broadcast_to(weight, (outputs, 1, *weight.shape)) if weight.ndim == 3 else weight
        )
        return weight.swapaxes(1, 2).reshape(outputs, -1, *weight.shape[-2:])
    return weight[..., None, :] if is_signal else weight


def real_weight(problem: Problem, weight: Array) -> Array:
    """(outputs, inputs, rows, columns) over all groups, or the one real kernel that they share.

    A complex weight becomes a 2x2 matrix on (real, imaginary) channels, or its first column.
    """
    if problem.types.is_complex:
        kernel = weight.shape[-2:]
        if problem.shares_kernel:
            weight = np.broadcast_to(weight, (problem.out.shape.channels, 1, *kernel))
        weight = weight.astype(problem.types.rounded)
        matrix = np.array([[weight.real, -weight.imag], [weight.imag, weight.real]])
        matrix = matrix[:, : 1 + problem.types.reads_complex].transpose(2, 0, 3, 1, 4, 5)
        weight = matrix.reshape(2 * len(weight), -1, *kernel)
    return np.ascontiguousarray(weight, problem.types.precision)


def real_bias(problem: Problem, bias: Array | None) -> Array:
    """A value for each real output channel. A real problem's may be one for all."""
    types = problem.types
    if not types.is_complex:
        return _NO_BIAS if bias is None else np.ascontiguousarray(bias, types.precision)
    if bias is None or bias.ndim == 0:
        bias = np.full(problem.out.shape.channels, 0 if bias is None else bias, types.rounded)
    return np.ascontiguousarray(bias, types.rounded).view(types.precision)


def strides(problem: Problem) -> tuple[int, int]:
    """Bytes between output channels in `real_weight` and in `real_bias`."""
    size, is_complex = problem.types.precision.itemsize, problem.types.is_complex
    return (
        size * problem.taps * (is_complex or not problem.shares_kernel),
        size * (is_complex or problem.bias_per_channel),
    )
