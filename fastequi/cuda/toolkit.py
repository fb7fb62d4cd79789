"""Plan the equivariance toolkit's operations on a GPU."""

import math
from typing import Any

import numpy as np

from ..kernels.cuda import planes
from ..kernels.cuda import windows as kernels
from ..kernels.cuda.images import Frame, Style
from ..kernels.rules import reductions
from ..kernels.rules.local import filter_of
from ..problem.convolution import Problem
from ..problem.dtypes import format_of
from ..problem.geometry import ceil_div
from ..program.steps import Operand, Step, Temporary
from .driver import BoundKernel, Gpu
from .frames import style_and_frame
from .launches import GpuLaunch, Planned
from .work import StreamWork

_CELLS_PER_THREAD, _MOST_BANDS, _BLOCKS_PER_MULTIPROCESSOR = 8, 256, 8


def _described(operation: str, problem: Problem) -> tuple[Style, Frame]:
    types, slides = problem.types, problem.slides
    if operation in ("translate", "downsample", "upsample"):  # which move bits as they are
        types = types._replace(precision=types.precision if types.is_complex else types.result)
    work = problem.sum_type if operation == "locally connected" else types.precision
    style, frame = style_and_frame(
        problem.x,
        problem.out,
        slides,
        types,
        work,
        problem.options.activation,
        problem.options.slope,
    )
    # Windows are arguments here, so one kernel serves them all.
    rows, columns = (
        window._replace(taps=0, stride=0, dilation=1) for window in (style.rows, style.columns)
    )
    wide = style.wide or math.prod(problem.x.shape[2:]) >= 2**31
    height, width = problem.out.shape[2:]
    return style._replace(rows=rows, columns=columns, wide=wide), frame._replace(
        rows=frame.rows._replace(outputs=height), columns=frame.columns._replace(outputs=width)
    )


def windows(step: Step, gpu: Gpu) -> Planned:
    """A thread for each value of the result."""
    operation, problem, threads = step.operation, step.problem, kernels.THREADS
    style, frame = _described(operation, problem)
    channels = problem.out.shape.channels * style.write_parts
    blocks = ceil_div(math.prod(problem.out.shape._replace(channels=channels)), threads)
    arguments = kernels.WindowArguments(
        x=0,
        out=0,
        table=0,
        biases=0,
        frame=frame,
        channels=channels,
        interleaved=problem.out.is_interleaved,
        row_stride=problem.rows.stride,
        column_stride=problem.columns.stride,
        shape=filter_of(
            problem.inputs, problem.rows.taps, problem.columns.taps, problem.is_compensated
        ),
    )

    def launch(work: StreamWork, x: int, *operands: Any) -> None:
        *weights, out = operands
        moved = frame
        if operation in ("max", "average"):
            levels = reductions.window_levels(operation, problem.rows.taps, problem.columns.taps)
            kernel = kernels.pool(style, levels, threads=threads)
        elif operation == "locally connected":
            kernel = kernels.locally_connected(style, threads=threads)
        elif operation == "quotient":
            kernel = kernels.quotient(style, threads=threads)
        elif operation == "translate":
            down, right = weights.pop().tolist()
            is_far = max(abs(down), abs(right), frame.rows.size, frame.columns.size) >= 2**29
            kernel = kernels.move(
                style._replace(wide=style.wide or is_far), operation, threads=threads
            )
            moved = frame._replace(
                rows=frame.rows._replace(before=frame.rows.before + down),
                columns=frame.columns._replace(before=frame.columns.before + right),
            )
        else:
            kernel = kernels.move(style, operation, threads=threads)
        tables = [work.read(array).address for array in weights]
        BoundKernel(gpu, kernel, blocks, arguments._replace(frame=moved))(
            work.stream, x, out, *tables
        )

    yield GpuLaunch(launch, step.operands)


def whole_planes(step: Step, gpu: Gpu) -> Planned:
    operation, problem = step.operation, step.problem
    style, frame = _described(operation, problem)
    (images, channels, height, width), threads = problem.x.shape, planes.THREADS
    channels, area = channels * style.read_parts, height * width
    count, reduction = images * channels, reductions.Reduction(operation, style.reads[-1])

    # Neighbouring threads read neighbouring values: a pixel's channels, or a plane's cells.
    together = min(32, 1 << (channels - 1).bit_length()) if problem.x.is_interleaved else 1
    sharers = min(threads // together, 1 << (area // _CELLS_PER_THREAD).bit_length())
    groups = ceil_div(count, threads // sharers)
    wanted = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors, max(groups, 1))
    bands = min(_MOST_BANDS, wanted, ceil_div(area, sharers * _CELLS_PER_THREAD))
    passes = (False, True)[: 1 + reduction.has_sums]
    sweeps = [planes.sweep(style, reduction, adds, threads=threads) for adds in passes]
    conclude = planes.conclude(reduction, format_of(problem.out.dtype), threads=threads)

    states = Temporary((reductions.STATE_WORDS, bands, count), np.dtype(np.int64))
    arguments = planes.PlaneArguments(
        x=0,
        out=0,
        states=0,
        frame=frame,
        channels=channels,
        planes=count,
        bands=bands,
        sharers=sharers,
        interleaved=problem.x.is_interleaved,
        bits=reductions.step_bits(area),
    )
    grids = [*((sweep, groups * bands) for sweep in sweeps), (conclude, ceil_div(count, threads))]
    for kernel, blocks in grids:
        yield GpuLaunch(
            BoundKernel(gpu, kernel, blocks, arguments), (*step.operands, Operand(states))
        )
