"""Plan translation and polyphase sampling."""

import math
from dataclasses import replace

import numpy as np

from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.toolkit import energy, move
from ...kernels.cpu.toolkit.move import stretched
from ...kernels.rules.axes import Axes
from ...problem.arrays import View
from ...problem.convolution import Problem
from ...problem.dtypes import FLOAT64
from ...problem.geometry import arrangement, ceil_div
from ...program.steps import Operand, Step, Temporary
from ..costs import Counts
from ..engine import jobs, staging
from ..engine.footprints import count_pass
from .blocks import channel_blocks
from .parts import as_real, by_parts


def _whole_pixels(x: View) -> Axes:
    """A grain that divides no pixel, and only long rows."""
    return Axes(1, x.shape.channels if x.is_interleaved else 1, 1, 4096)


@as_real
def translation(step: Step, available: int) -> jobs.Planned:
    problem, x, out, tables = step.problem, step.problem.x, step.problem.out, Tables()
    size = out.dtype.itemsize

    def count(counts: Counts, shape: Axes) -> int:
        for columns in shape.columns // 2, ceil_div(shape.columns, 2):  # a shift cuts each row
            piece = shape._replace(columns=columns)
            staging.count_copy(counts, piece, x.strides, out.strides, size, size)
        count_pass(counts, x, shape)
        return 0

    grid, blocking = channel_blocks(out.shape, _whole_pixels(out), count, available)
    lines = staging.dense_line(problem.rows, 1), staging.dense_line(problem.columns, 1)
    types = problem.types._replace(precision=out.dtype)
    into_out = staging.staging(tables, x, problem.slides, lines, out.strides, types, out.dtype)
    details = move.ShiftJob(grid, into_out, out.strides)
    yield jobs.Launch(jobs.Work(move.shift(), details, tables, blocking), step.operands)


def sampling(step: Step, available: int) -> jobs.Planned:
    """Plan "downsample" or "upsample"."""
    return _sampling(step._replace(problem=_as_words(step.problem)), available)


def _as_words(problem: Problem) -> Problem:
    """Narrow channels or a complex value as one float, whose bits move more quickly."""
    x, out, size = problem.x, problem.out, problem.x.dtype.itemsize
    is_packed = x.strides.channels == out.strides.channels == size
    word = math.gcd(x.shape.channels * size, 8) if is_packed else size
    if x.dtype != out.dtype or word not in (4, 8):
        return problem

    def regrouped(array: View) -> View:
        shape = array.shape._replace(channels=array.shape.channels * size // word)
        strides = array.strides._replace(channels=word) if is_packed else array.strides
        return View(shape, strides, np.dtype(f"f{word}"))

    return replace(problem, x=regrouped(x), out=regrouped(out))


@by_parts
def _sampling(step: Step, available: int) -> jobs.Planned:
    x, out, stride = step.problem.x, step.problem.out, step.problem.options.stride
    upward, size, tables = step.operation == "upsample", out.dtype.itemsize, Tables()
    coarse, fine = (x, out) if upward else (out, x)
    one_grid = stretched(fine.strides, stride)

    def count(counts: Counts, shape: Axes) -> int:
        covered = stretched(shape, stride)
        count_pass(counts, fine, covered)
        source, to = (x.strides, one_grid) if upward else (one_grid, out.strides)
        staging.count_copy(counts, shape, source, to, size, size)
        if not upward:
            return 0
        staging.count_copy(counts, covered, out.strides, out.strides, size, size)  # the zeros
        counts.touch(math.prod(covered) * size, math.prod(covered) * size)
        return math.prod(covered) * size

    # Each image has its own phase, so a block holds one.
    grid, blocking = channel_blocks(coarse.shape, _whole_pixels(coarse), count, available, images=1)
    details = move.SampleJob(
        grid=grid,
        coarse=coarse.strides,
        fine=fine.strides,
        stride=move.Stride(*stride),
        copy=staging.copier(x.dtype, out.dtype),
        zero=tables.add([0]),
    )
    yield jobs.Launch(jobs.Work(move.sample(upward), details, tables, blocking), step.operands)


def clear_phases(step: Step, available: int) -> jobs.Planned:
    """Write the (images, 2) phases of largest norm, or `energy.UNDECIDED`."""
    problem, (given, phases) = step.problem, step.operands
    x, work, stride = problem.x, problem.types.precision, problem.options.stride
    parts, grids, size = 1 + (x.dtype.kind == "c"), math.prod(stride), work.itemsize
    one_grid = stretched(x.strides, stride)
    arranged = arrangement(4, "NHWC" if x.is_interleaved else "NCHW")

    def count(counts: Counts, shape: Axes) -> int:
        count_pass(counts, x, stretched(shape, stride))
        # Each grid and part is copied to scratch, then squared.
        copies = shape._replace(images=shape.images * grids * parts)
        packed = arranged.contiguous_strides(shape, size)
        staging.count_copy(counts, copies, one_grid, packed, x.dtype.itemsize // parts, size)
        counts.multiply_adds += math.prod(copies) / target.lanes(8)
        return math.prod(shape) * (size + grids * x.dtype.itemsize)

    grid, blocking = channel_blocks(problem.out.shape, _whole_pixels(x), count, available, images=1)
    details = energy.EnergyJob(
        grid=grid,
        blocks=blocking.tasks // max(x.shape.images, 1),
        fine=x.strides,
        stride=move.Stride(*stride),
        is_interleaved=x.is_interleaved,
        parts=parts,
        imaginary=x.dtype.itemsize // 2,
        convert=staging.copier(x.dtype, work),
    )
    scratch_bytes, tables = math.prod(grid.block) * size, Tables()
    summing = jobs.Work(energy.sum_squares(size), details, tables, blocking, scratch_bytes)
    choosing = jobs.Work(energy.choose_phases(), details, tables, jobs.spread(1, 0, 1))
    energies = Operand(Temporary((blocking.tasks, grids), FLOAT64))
    return [jobs.Launch(summing, (given, energies)), jobs.Launch(choosing, (energies, phases))]
