"""Plan the local pools."""

import math
from typing import Any

from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.finish import finish
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import stage
from ...kernels.cpu.engine.target import LINE_BYTES
from ...kernels.cpu.toolkit import pool
from ...kernels.cpu.toolkit.channelwise import fold_lanes
from ...kernels.rules.axes import Axes
from ...problem.arrays import View
from ...problem.dtypes import format_of
from ...problem.geometry import round_up
from ...program.steps import Step
from ..engine import jobs, staging
from ..engine.blocking import LONGEST_TASK, Cost, choose_blocks
from .channelwise import whole_of

_LONGEST_STEP = 4
_MANY_TAPS = 64  # in a pass; with fewer, a block ends long before Ctrl-C is due


def _strides(shape: Axes, size: int, interleaved: bool) -> Axes:
    if interleaved:
        return staging.interleaved_strides(shape, size, tight=True)
    return staging.planar_strides(shape, size)


def windows(step: Step, available: int) -> jobs.Planned:
    """The "max" or "average" of each window."""
    problem = step.problem
    x, out, types, slides = problem.x, problem.out, problem.types, problem.slides
    rows, columns = slides
    work, parts = types.precision, 1 + types.is_complex
    size, lanes = work.itemsize, fold_lanes(work.itemsize)
    interleaved, channels = x.is_interleaved, x.shape.channels * parts
    # A vector takes every `pace`th cell of a row, or every such pixel if several fit in it.
    group = channels if interleaved else 1
    is_stepped = 1 < columns.stride <= _LONGEST_STEP and 2 * group <= lanes
    pace, group = (columns.stride, group) if is_stepped else (1, 1)

    def is_ready(array: View) -> bool:
        fastest = array.strides.channels if interleaved else array.strides.columns
        is_tight = group == 1 or array.strides.columns == group * size
        return array.dtype == work and fastest == size and is_tight

    reads_x, writes_out = is_ready(x) and parts == 1, is_ready(out)
    is_padded = any(slide.before + slide.after for slide in slides)
    # A tap costs a load for each cell that it steps over, unless channels fill the lanes.
    gather = pace if is_stepped or interleaved or columns.stride == 1 else lanes
    one_pass, two_passes = problem.area * gather, (rows.taps + 3) * columns.stride
    two_passes += columns.taps * gather
    by_column = two_passes < one_pass

    def layout(block: Extent) -> tuple[Any, list[Axes], list[Axes], list[int]]:
        """The lines, and the shape, strides and end of the input, columns and results."""
        lines = staging.dense_line(rows, block.rows), staging.dense_line(columns, block.columns)
        result = Axes(*block[1:])
        wide = result._replace(columns=lines[1].cells)
        shapes = [wide._replace(rows=lines[0].cells), wide, result]
        strides = [_strides(shape, size, interleaved) for shape in shapes]
        ends = [LINE_BYTES]
        for used, stride in zip(uses, strides, strict=True):
            ends.append(ends[-1] + used * round_up(block.images * stride.images, LINE_BYTES))
        return lines, shapes, strides, ends[1:]

    def cost(block: Extent) -> Cost:
        _, shapes, _, ends = layout(block)
        passes = [staging.copy_cycles(shape, size, interleaved, False) for shape in shapes]
        cycles = passes[0] * (1 + uses[0]) + passes[2] * (min(one_pass, two_passes) / 3 + uses[2])
        return Cost(cycles * (1 + staging.cache_penalty(ends[-1])) / 2, ends[-1])

    uses = is_padded or not reads_x, by_column, not writes_out
    whole = whole_of(out.shape)._replace(groups=out.shape.channels * parts)
    grain = Extent(1, 1, 4 * lanes, 1, 1) if interleaved else Extent(1, 1, parts, 1, 4 * lanes)
    longest = math.inf if any(uses[:2]) else LONGEST_TASK  # otherwise scratch bounds a block
    blocking, tables = choose_blocks(whole, grain, cost, available, longest=longest), Tables()
    lines, _, (staged, by_columns, results), ends = layout(blocking.block)
    form, averages = format_of(work), step.operation == "average"
    is_slow = (max(rows.taps, columns.taps) if by_column else problem.area) > _MANY_TAPS
    details = pool.Pooling(
        Grid(whole, blocking.block),
        pool.Motion(rows.size, rows.taps, rows.stride, rows.before),
        pool.Motion(columns.size, columns.taps, columns.stride, columns.before),
        x.strides,
        reads_x,
        stage(),
        staging.staging(tables, x, slides, lines, staged, types, work),
        staged,
        pool.fold(form, averages, 1, 1, is_slow) if by_column else 0,
        pool.fold(form, averages, pace, group, is_slow),
        group > 1,
        ends[0] * by_column,
        by_columns,
        0 if writes_out else ends[1],
        out.strides if writes_out else results,
        finish(),
        staging.finishing(tables, out, results, types, problem.options, work),
    )
    job = jobs.Work(pool.pool(), details, tables, blocking, ends[-1])
    yield jobs.Launch(job, step.operands)
