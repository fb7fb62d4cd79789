"""Plan translation and polyphase sampling."""

import dataclasses
import math

import numpy as np

from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import stage
from ...kernels.cpu.toolkit import energy, move
from ...kernels.rules.axes import Axes
from ...problem.arrays import View
from ...problem.convolution import Problem
from ...problem.geometry import ceil_div
from ...program.steps import Operand, Step, Temporary
from ..engine import jobs, staging
from ..engine.blocking import Blocking, Cost, choose_blocks
from .channelwise import as_real, by_parts, repeated, whole_of

_LEAST_RUN = 4096  # columns


def _moving_blocks(array: View, whole: Extent, available: int, weight: int = 1) -> Blocking:
    """Blocks of whole pixels that fit the cache, since several copies go over each.

    A task moves `weight` cells for each of the block's.
    """

    def cost(block: Extent) -> Cost:
        shape, size = Axes(*block[1:]), array.dtype.itemsize
        cycles = weight * staging.copy_cycles(shape, size, array.is_interleaved, False)
        touched = weight * math.prod(shape) * size
        return Cost(cycles * staging.cache_penalty(touched), touched)

    grain = Extent(1, 1, whole.groups if array.is_interleaved else 1, 1, _LEAST_RUN)
    return choose_blocks(whole, grain, cost, available)


def _grid_blocks(coarse: View, weight: int, available: int) -> Blocking:
    """Each image has its own phase, so a block holds one."""
    whole = whole_of(coarse.shape)
    share = ceil_div(available, max(whole.images, 1))
    one = _moving_blocks(coarse, whole._replace(images=1), share, weight)
    return repeated(one, whole.images, available)


@as_real
def translation(step: Step, available: int) -> jobs.Planned:
    problem = step.problem
    out, slides, tables = problem.out, problem.slides, Tables()
    whole = whole_of(out.shape)
    blocking = _moving_blocks(out, whole, available)
    lines = staging.dense_line(problem.rows, 1), staging.dense_line(problem.columns, 1)
    types = problem.types._replace(precision=out.dtype)
    details = move.Shifting(
        Grid(whole, blocking.block),
        stage(),
        staging.staging(tables, problem.x, slides, lines, out.strides, types, out.dtype),
        out.strides,
    )
    work = jobs.Work(move.shift(), details, tables, blocking)
    yield jobs.Launch(work, step.operands)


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

    return dataclasses.replace(problem, x=regrouped(x), out=regrouped(out))


@by_parts
def _sampling(step: Step, available: int) -> jobs.Planned:
    problem = step.problem
    upward, stride, tables = step.operation == "upsample", problem.options.stride, Tables()
    coarse, fine = (problem.x, problem.out) if upward else (problem.out, problem.x)
    blocking = _grid_blocks(coarse, math.prod(stride) if upward else 2, available)
    details = move.Sampling(
        Grid(whole_of(coarse.shape), blocking.block),
        coarse.strides,
        fine.strides,
        *stride,
        upward,
        staging.copier(problem.x.dtype, problem.out.dtype),
        tables.add([0]),
    )
    yield jobs.Launch(jobs.Work(move.sample(), details, tables, blocking), step.operands)


def clear_phases(step: Step, available: int) -> jobs.Planned:
    """Write the (images, 2) phases of largest norm, or `energy.UNDECIDED`."""
    problem = step.problem
    x, work, stride = problem.x, problem.types.precision, problem.options.stride
    parts, grids = 1 + (x.dtype.kind == "c"), math.prod(stride)
    coarse = x._replace(shape=problem.out.shape, dtype=work)
    blocking = _grid_blocks(coarse, grids * parts, available)
    details = energy.Energies(
        Grid(whole_of(coarse.shape), blocking.block),
        blocking.tasks // max(x.shape.images, 1),
        x.strides,
        *stride,
        x.is_interleaved,
        parts,
        x.dtype.itemsize // 2,
        staging.copier(x.dtype, work),
    )
    scratch, tables = math.prod(blocking.block) * work.itemsize, Tables()
    summing = jobs.Work(energy.sum_squares(work.itemsize), details, tables, blocking, scratch)
    choosing = jobs.Work(energy.choose_phases(), details, tables, jobs.spread(1, 0, 1))
    energies = Operand(Temporary((blocking.tasks, grids), np.dtype(np.float64)))
    yield jobs.Launch(summing, (step.operands[0], energies))
    yield jobs.Launch(choosing, (energies, step.operands[-1]))
