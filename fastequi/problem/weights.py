"""Put a weight and a bias in the one form that every algorithm starts from."""

import numpy as np

from .arrays import Array
from .convolution import Problem

_NO_BIAS = np.zeros(1)  # zero in either precision


def real_weights(problem: Problem, weight: Array, bias: Array | None) -> tuple[Array, Array]:
    """Contiguous real arrays in the problem's precision, turned if `flip` asks for it.

    The weight is (outputs, inputs, rows, columns) over all groups, or one kernel if
    `problem.shares_kernel` and the problem is real. Likewise the bias may be one value.
    """
    precision = problem.types.precision
    if problem.options.flip:
        weight = weight[..., ::-1, ::-1]
    if problem.types.is_complex:
        weight, bias = _as_real(problem, weight, bias)
    return np.ascontiguousarray(weight, precision), real_bias(problem, bias)


def real_bias(problem: Problem, bias: Array | None) -> Array:
    return _NO_BIAS if bias is None else np.ascontiguousarray(bias, problem.types.precision)


def _as_real(problem: Problem, weight: Array, bias: Array | None) -> tuple[Array, Array]:
    """Each complex weight as a 2x2 matrix on (real, imaginary) channels, or its first column."""
    kernel, rounded = weight.shape[-2:], problem.types.rounded
    if problem.shares_kernel:
        weight = np.broadcast_to(weight, (problem.out.shape.channels, 1, *kernel))
    channels = len(weight)
    weight = weight.astype(rounded)
    matrix = np.array([[weight.real, -weight.imag], [weight.imag, weight.real]])
    matrix = matrix[:, : 1 + problem.types.reads_complex].transpose(2, 0, 3, 1, 4, 5)
    offsets = np.full(channels, 0 if bias is None else bias, rounded)
    return matrix.reshape(2 * channels, -1, *kernel), offsets.view(problem.types.precision)


def strides(problem: Problem) -> tuple[int, int]:
    """Bytes between output channels in the two arrays of `real_weights`."""
    size, is_complex = problem.types.precision.itemsize, problem.types.is_complex
    return (
        size * problem.taps * (is_complex or not problem.shares_kernel),
        size * (is_complex or problem.bias_per_channel),
    )
