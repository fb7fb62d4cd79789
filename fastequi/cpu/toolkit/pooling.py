"""Plan the "max" or "average" of each window."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...kernels.cpu.engine.copy import LONGEST_STEP
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import LINE_BYTES
from ...kernels.cpu.toolkit import pool
from ...kernels.cpu.toolkit.channelwise import fold_lanes
from ...kernels.rules.axes import Axes
from ...kernels.rules.reductions import window_levels
from ...problem.arrays import View
from ...problem.dtypes import format_of
from ...problem.geometry import ceil_div, round_up
from ...program.steps import Constant, Operand, Step
from ..conv import analysis
from ..convolution import Convolutions
from ..costs import Counts
from ..engine import jobs, staging
from ..engine.footprints import count_pass, inner_share
from .blocks import channel_blocks

_VAST, _EXAMINING = 1 << 16, 100  # cells, and cycles for each


def average(step: Step, available: int) -> jobs.Planned:
    """By folding each window, or by dividing a convolution with ones. The bits are the same."""
    (folding,), (x, out), problem = windows(step, available), step.operands, step.problem
    overlaps = any(slide.taps > slide.stride for slide in problem.slides)
    # A few vast windows are folded sooner than a kernel of their size is examined.
    is_quick = problem.area > _VAST and folding.work.blocking.cycles < _EXAMINING * problem.area
    if is_quick or not (overlaps and analysis.may_have_structure(problem)):
        return [folding]
    ones = np.ones([slide.taps for slide in problem.slides], problem.types.precision)
    found = analysis.find(problem, ones)
    assert found is not None
    box = replace(
        problem, structure=found.structure._replace(is_binding=True, divisor=problem.area)
    )
    as_box = Convolutions([Step("convolution", box, (x, Operand(Constant(ones)), out))], available)
    return [min(*as_box.launches(), folding, key=lambda launch: launch.work.blocking.cycles)]


def windows(step: Step, available: int) -> Iterator[jobs.Launch]:
    problem, tables = step.problem, Tables()
    x, out, types, (rows, columns) = problem.x, problem.out, problem.types, problem.slides
    work, parts, interleaved = types.precision, 1 + types.is_complex, x.is_interleaved
    size, lanes = work.itemsize, fold_lanes(work.itemsize)
    x_size, out_size = (array.dtype.itemsize // parts for array in (x, out))
    # A vector takes every `pace`th cell of a row, or every such pixel if several fit in it.
    group = x.shape.channels * parts if interleaved else 1
    is_paced = 1 < columns.stride <= LONGEST_STEP and 2 * group <= lanes
    pace, group = (columns.stride, group) if is_paced else (1, 1)

    def is_like_scratch(array: View) -> bool:
        fastest = array.strides.channels if interleaved else array.strides.columns
        is_tight = group == 1 or array.strides.columns == group * size
        return array.dtype == work and fastest == size and is_tight

    reads_x, writes_out = is_like_scratch(x) and parts == 1, is_like_scratch(out)
    stages = not reads_x or any(slide.before + slide.after for slide in problem.slides)
    # A tap takes a load for each cell that it steps over, unless channels fill the lanes.
    tap_loads = pace if is_paced or interleaved or columns.stride == 1 else lanes
    one_pass = Counts(unaligned_loads=problem.area * tap_loads)
    two_passes = Counts(
        unaligned_loads=rows.taps * columns.stride + columns.taps * tap_loads,
        copied_vectors=columns.stride,
    )
    by_column = two_passes.cycles < one_pass.cycles

    def layout(block: Axes) -> tuple[Any, list[Axes], list[Axes], list[int]]:
        """The lines, and the shape, strides and end in scratch of the input, columns and result."""
        lines = tuple(map(staging.dense_line, problem.slides, block[2:]))
        wide = block._replace(columns=lines[1].cells)
        shapes = [wide._replace(rows=lines[0].cells), wide, block]
        strides = [_scratch_strides(shape, size, interleaved) for shape in shapes]
        sizes = (
            is_used * round_up(block.images * each.images, LINE_BYTES)
            for is_used, each in zip((stages, by_column, not writes_out), strides, strict=True)
        )
        return lines, shapes, strides, list(itertools.accumulate(sizes))

    def count(counts: Counts, block: Axes) -> int:
        _, (inputs, wide, _), strides, ends = layout(block)
        folds = [(wide, rows.taps)] if by_column else []
        folds.append((block, tap_loads * (columns.taps if by_column else problem.area)))
        for shape, loads in folds:
            run = shape.channels if interleaved else 1
            run *= shape.columns if run < lanes else 1
            vectors = math.prod(shape) / run * ceil_div(run, lanes)
            counts.multiply_adds += vectors * loads
            counts.unaligned_loads += vectors * loads
            counts.stores += vectors
            counts.sites += math.prod(shape) / run
            counts.calls += 1
        # Only blocks that meet the padding are staged, if the others can be read where they lie.
        inner = math.prod(map(inner_share, problem.slides, block[2:])) if reads_x else 0
        staged = inputs.images * (1 - inner), *inputs[1:]  # on average
        staging.count_copy(counts, staged, x.strides, strides[0], x_size, size)
        if not writes_out:
            staging.count_copy(counts, block, strides[2], out.strides, size, out_size)
        count_pass(counts, x, inputs)
        counts.touch(2 * ends[-1], ends[-1])
        return ends[-1]

    whole, run = out.shape._replace(channels=out.shape.channels * parts), pool.ABREAST * lanes
    grain = Axes(1, run, 1, 1) if interleaved else Axes(1, parts, 1, run)
    grid, blocking = channel_blocks(whole, grain, count, available)
    lines, _, (staged, by_columns, results), ends = layout(Axes(*grid.block[1:]))
    form, levels = format_of(work), functools.partial(window_levels, step.operation)
    details = pool.PoolJob(
        grid=grid,
        rows=pool.PoolAxis(rows.size, rows.taps, rows.stride, rows.before),
        columns=pool.PoolAxis(columns.size, columns.taps, columns.stride, columns.before),
        x=x.strides,
        reads_x=reads_x,
        staging=staging.staging(tables, x, problem.slides, lines, staged, types, work),
        staged=staged,
        fold_down=pool.fold(form, levels(rows.taps, 1), 1, 1) if by_column else 0,
        columns_at=ends[0],
        column_strides=by_columns,
        fold_across=pool.fold(
            form, levels(1 if by_column else rows.taps, columns.taps), pace, group
        ),
        results_at=ends[1],
        result_strides=out.strides if writes_out else results,
        finishing=0 if writes_out else staging.finishing(tables, problem, results, work),
    )
    yield jobs.Launch(jobs.Work(pool.pool(), details, tables, blocking, ends[-1]), step.operands)


def _scratch_strides(shape: Axes, size: int, interleaved: bool) -> Axes:
    if interleaved:
        return staging.interleaved_strides(shape, size, tight=True)
    return staging.planar_strides(shape, size)
