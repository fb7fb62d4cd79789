"""Plan the sums of a weight's gradient."""

import math

from ..kernels.cuda.block import WARP
from ..kernels.cuda.weight_grad import (
    CHAIN_PIXELS,
    SIDE,
    THREADS,
    FactorStyles,
    WeightGradArguments,
    dot_products,
    outer_products,
)
from ..problem.geometry import ceil_div, pointwise, round_up
from ..problem.gradients import real_shape
from ..program.reduction import adding_splits
from ..program.steps import Step
from .driver import BoundKernel, Gpu
from .frames import style_and_frame
from .launches import GpuLaunch, Planned

# Fixed, not taken from the GPU at hand, so that every GPU sums in the same order.
_WANTED_BLOCKS = 1024
_SPLIT_BYTES = 32 << 20  # of all the splits' weights together
_MOST_DOT_TAPS = 9


def weight_gradient(step: Step, gpu: Gpu) -> Planned:
    problem = step.problem
    grad, types, shape = problem.out, problem.types, real_shape(problem)
    outputs, precision = shape.images // problem.groups, types.precision
    x_style, x_frame = style_and_frame(problem.x, grad, problem.slides, types, precision)
    slides = pointwise(grad.shape.rows), pointwise(grad.shape.columns)
    grad_types = types._replace(reads_complex=grad.dtype.kind == "c")
    grad_style, grad_frame = style_and_frame(grad, grad, slides, grad_types, precision)
    operands = FactorStyles(x_style, grad_style._replace(wide=x_style.wide), problem.options.flip)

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
    arguments = WeightGradArguments(
        x=0,
        grad=0,
        sums=0,
        x_frame=x_frame,
        grad_frame=grad_frame,
        groups=problem.groups,
        outputs=outputs,
        inputs=problem.inputs,
        split_pixels=each,
    )
    splits = ceil_div(pixels, each)
    sums, adding = adding_splits(step, splits)
    bound = BoundKernel(gpu, kernel, blocks * splits, arguments)
    return [GpuLaunch(bound, (*step.operands[:2], sums)), *adding]
