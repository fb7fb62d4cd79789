"""Plan the sums of a weight's gradient."""

import math
from typing import NamedTuple

from ..kernels.cuda.block import WARP
from ..kernels.cuda.weight_grad import (
    CHAIN_PIXELS,
    SIDE,
    THREADS,
    Operands,
    WeightGrad,
    dot_products,
    outer_products,
)
from ..problem.convolution import Problem
from ..problem.geometry import ceil_div, round_up
from ..program.steps import pointwise, real_shape
from .driver import Gpu, Launch
from .frames import style_and_frame

# Fixed, not taken from the GPU at hand, so that every GPU sums in the same order.
_WANTED_BLOCKS = 1024
_SPLIT_BYTES = 32 << 20  # of all the splits' weights together
_MOST_DOT_TAPS = 9


class Sums(NamedTuple):
    splits: int
    launch: Launch  # of x, the output's gradient and the splits' sums


def weight_sums(problem: Problem, gpu: Gpu) -> Sums:
    """`problem.out` stands for the output's gradient."""
    grad, types, shape = problem.out, problem.types, real_shape(problem)
    outputs, precision = shape.images // problem.groups, types.precision
    x_style, x_frame = style_and_frame(problem.x, grad, problem.slides, types, precision)
    slides = pointwise(grad.shape.rows), pointwise(grad.shape.columns)
    grad_types = types._replace(reads_complex=grad.dtype.kind == "c")
    grad_style, grad_frame = style_and_frame(grad, grad, slides, grad_types, precision)
    operands = Operands(x_style, grad_style._replace(wide=x_style.wide), problem.options.flip)

    if outputs >= SIDE // 2:
        tall, wide = (
            min((4, 2, 1), key=lambda n: ceil_div(total, SIDE * n) * (n + 1))
            for total in (outputs, problem.taps)
        )
        kernel = outer_products(operands, tall, wide, threads=THREADS)
        blocks = (
            problem.groups * ceil_div(outputs, SIDE * tall) * ceil_div(problem.taps, SIDE * wide)
        )
        grain = CHAIN_PIXELS
    else:
        across = min(WARP, 1 << shape.images.bit_length() - 1) if problem.x.is_interleaved else 1
        wide = ceil_div(problem.taps, ceil_div(problem.taps, _MOST_DOT_TAPS))
        kernel = dot_products(operands, across, wide, threads=THREADS)
        blocks = ceil_div(shape.images, across) * ceil_div(problem.taps, wide)
        grain = 16 * THREADS // across

    pixels = grad.shape.images * grad.shape.rows * grad.shape.columns
    most = min(
        ceil_div(_WANTED_BLOCKS, blocks), _SPLIT_BYTES // (math.prod(shape) * precision.itemsize)
    )
    each = round_up(ceil_div(pixels, max(most, 1)), grain)
    arguments = WeightGrad(
        0, 0, 0, x_frame, grad_frame, problem.groups, outputs, problem.inputs, each
    )
    splits = ceil_div(pixels, each)
    return Sums(splits, Launch(gpu, kernel, blocks * splits, arguments))
