"""Plan translation and polyphase sampling."""

import dataclasses
import math

from ..kernels.cpu import move
from ..kernels.cpu.blocks import Extent, Grid
from ..kernels.cpu.copy import Axes
from ..kernels.cpu.records import Tables
from ..kernels.cpu.stage import stage
from ..problem import Problem, View
from ..schedule import Schedule
from . import jobs, staging
from .blocking import Blocking, Cost, ceil_div, choose_blocks
from .channelwise import by_parts, part_of, repeated, whole_of


def _moving_blocks(array: View, whole: Extent, available: int, weight: int = 1) -> Blocking:
    """Blocks that keep the array's rows and pixels whole."""

    def cost(block: Extent) -> Cost:
        shape, size = Axes(*block[1:]), array.dtype.itemsize
        return Cost(weight * staging.copy_cycles(shape, size, array.is_interleaved, False), 0)

    grain = Extent(1, 1, whole.groups if array.is_interleaved else 1, 1, whole.columns)
    return choose_blocks(whole, grain, cost, available)


def translation(operation: str, problem: Problem, available: int) -> Schedule:
    doubled = _as_real_cells(problem) if problem.types.is_complex else None
    if doubled is None:
        return by_parts(_translation)(operation, problem, available)
    cells = doubled.columns.size // problem.columns.size
    return dataclasses.replace(_translation(operation, doubled, available, cells), problem=problem)


def _as_real_cells(problem: Problem) -> Problem | None:
    """A complex translation as one of twice the channels or columns, where memory allows that."""
    real, arrays, size = (
        part_of(problem, "real"),
        (problem.x, problem.out),
        problem.x.dtype.itemsize,
    )
    if any(slide.fill.real != slide.fill.imag for slide in (problem.rows, problem.columns)):
        return None
    if all(array.strides.channels == size for array in arrays):
        axis, columns = "channels", real.columns
    elif all(array.strides.columns == size for array in arrays) and problem.columns.mode in (
        "circular",
        "constant",
    ):
        doubled = {name: 2 * getattr(real.columns, name) for name in ("size", "before", "after")}
        axis, columns = "columns", real.columns._replace(**doubled)
    else:
        return None
    x, out = (
        View(
            array.shape._replace(**{axis: 2 * getattr(array.shape, axis)}),
            array.strides._replace(**{axis: size // 2}),
            array.dtype,
        )
        for array in (real.x, real.out)
    )
    return dataclasses.replace(real, x=x, out=out, columns=columns)


def _translation(operation: str, problem: Problem, available: int, cells: int = 1) -> Schedule:
    out, slides, tables = problem.out, (problem.rows, problem.columns), Tables()
    whole = whole_of(out.shape)
    blocking = _moving_blocks(out, whole, available)
    lines = staging.dense_line(problem.rows, 1), staging.dense_line(problem.columns, 1)
    types = problem.types._replace(precision=out.dtype)
    details = move.Shifting(
        Grid(whole, blocking.block),
        stage(),
        staging.staging(tables, problem.x, slides, lines, out.strides, types, out.dtype),
        out.strides,
        cells,
    )
    work = jobs.Work(move.shift(), details, tables, blocking)
    return jobs.schedule(problem, operation, work)


@by_parts
def sampling(operation: str, problem: Problem, available: int) -> Schedule:
    """Plan "downsample" or "upsample", at the phases that `run` takes in place of weights."""
    upward, stride, tables = operation == "upsample", problem.options.stride, Tables()
    coarse, fine = (problem.x, problem.out) if upward else (problem.out, problem.x)
    whole = whole_of(coarse.shape)
    # Each image has its own phase, so a block holds one.
    share = ceil_div(available, max(whole.images, 1))
    one = _moving_blocks(coarse, whole._replace(images=1), share, math.prod(stride))
    details = move.Sampling(
        Grid(whole, one.block),
        coarse.strides,
        fine.strides,
        *stride,
        upward,
        staging.copier(problem.x.dtype, problem.out.dtype),
        tables.add([0]),
    )
    blocking = repeated(one, whole.images, available)
    work = jobs.Work(move.sample(), details, tables, blocking)
    return jobs.schedule(problem, operation, work)
