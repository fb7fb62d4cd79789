"""Plan the sums of a weight's gradient: chunks, blocks and the job. See weight_tiles.py."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import stage
from ...kernels.cpu.engine.target import LINE_BYTES, VECTOR_BYTES
from ...kernels.cpu.weight_grad.splits import Factor, Results, WeightGrad, weight_grad
from ...kernels.rules.axes import Axes
from ...problem.arrays import View, c_strides
from ...problem.convolution import Problem
from ...problem.dtypes import DType
from ...problem.geometry import ceil_div, pointwise, round_up
from ...problem.gradients import real_shape
from ..engine import jobs, staging, threads
from ..engine.blocking import Blocking, finish_time

_STAGING_CYCLES = 4  # for each vector
_SPLIT_BYTES = 16 << 20  # of all the splits' weights together


def evenly(total: int, most: int, unit: int = 1) -> int:
    """The size of the fewest equal parts of about `most` or less."""
    return min(total, round_up(ceil_div(total, ceil_div(total, max(most, 1))), unit))


class Splits(NamedTuple):
    splits: int
    work: jobs.Work  # on x, the output's gradient and the splits' sums


def results(problem: Problem) -> Results:
    size, shape = problem.types.precision.itemsize, real_shape(problem)
    strides, split = Axes(*c_strides(shape, size)), math.prod(shape) * size
    if not problem.options.flip:
        return Results(0, split, strides)
    turned = strides._replace(rows=-strides.rows, columns=-strides.columns)
    return Results((problem.area - 1) * size, split, turned)


def grad_staging(
    tables: Tables, problem: Problem, chunk: Extent, strides: Axes, staged: DType
) -> int:
    grad, types = problem.out, problem.types._replace(reads_complex=problem.out.dtype.kind == "c")
    rows, columns = pointwise(grad.shape.rows), pointwise(grad.shape.columns)
    lines = staging.dense_line(rows, chunk.rows), staging.dense_line(columns, chunk.columns)
    return staging.staging(tables, grad, (rows, columns), lines, strides, types, staged)


class _Scratch(NamedTuple):
    x: Axes  # strides
    grad: Axes
    sums: Axes
    starts: tuple[int, int, int, int]  # of the gradient, the sums, the pixels, and the end


class SplitSums(ABC):
    """A block is an `Extent` of outputs, splits, groups and inputs; a chunk, one of pixels."""

    chunk_pixels: int
    split_pixels: int  # the fewest that repay writing a split's sums and adding them again
    budget: int  # bytes of scratch
    output_grain = input_grain = 2  # the parts of a complex channel stay together
    group_grain: int = 1
    depth = 1
    x_interleaved = grad_interleaved = True
    across_pixels = False
    pixel_bytes = 0
    reads_grad_in_place = False

    def __init__(self, problem: Problem, most_splits: int) -> None:
        self.problem, self.size = problem, problem.types.precision.itemsize
        self.lanes, self.shape = target.lanes(self.size), real_shape(problem)
        self.outputs = self.shape.images // problem.groups
        self.arrange()
        images, _, height, width = problem.out.shape
        self.pixels = Extent(1, images, 1, height, width)
        # At least twice the kernel's height, or chunks would stage mostly each other's rows.
        reach = 2 * ceil_div(problem.rows.span, problem.rows.stride)
        least_rows = min(height, max(min(8, self.chunk_pixels // self.lanes), reach))
        columns = evenly(width, max(self.chunk_pixels // least_rows, self.lanes), self.lanes)
        rows = evenly(height, max(self.chunk_pixels // columns, least_rows))
        self.chunk = Extent(
            1, evenly(images, self.chunk_pixels // (rows * columns)), 1, rows, columns
        )
        self.chunk_count = math.prod(map(ceil_div, self.pixels, self.chunk))
        most = min(
            self.chunk_count,
            most_splits,
            math.prod(self.pixels) // self.split_pixels,
            _SPLIT_BYTES // (math.prod(self.shape) * self.size),
        )
        self.splits = 1 << max(most, 1).bit_length() - 1
        down = staging.dense_line if self.depth > 1 else staging.any_line
        along = staging.phased_line if self.across_pixels else staging.any_line
        self.lines = down(problem.rows, rows), along(problem.columns, columns)

    @abstractmethod
    def arrange(self) -> None:
        """Set the attributes above."""

    @abstractmethod
    def sums(self, block: Extent) -> tuple[Axes, int]:
        """The strides of a block's finished sums, and the bytes that they need on the way."""

    @abstractmethod
    def tile(
        self, tables: Tables, block: Extent, x: Axes, grad: Axes, cells: Any
    ) -> dict[str, int]:
        """The fields of `WeightGrad` for the tile. `cells` are the staged taps' (input, u, v)."""

    def strides(self, shape: Axes, interleaved: bool) -> Axes:
        if interleaved:
            return staging.interleaved_strides(shape, self.size)
        return staging.planar_strides(shape, self.size, VECTOR_BYTES if self.across_pixels else 1)

    def staged_at_once(self, array: View, interleaved: bool) -> int:
        """Planes are turned a vector's worth at a time, so that each is read in one run."""
        turns = interleaved and not array.is_interleaved
        return self.lanes if turns else 2 * array.shape.channels

    def scratch(self, block: Extent) -> _Scratch:
        images, (rows, columns) = self.chunk.images, self.lines
        shape = Axes(images, block.groups * block.rows, rows.cells, columns.cells)
        x = self.strides(shape, self.x_interleaved)
        shape = Axes(images, block.groups * block.outputs, *self.chunk[3:])
        grad = self.strides(shape, self.grad_interleaved)
        if self.grad_interleaved:  # with no gaps between rows, short ones are copied as one
            grad = grad._replace(rows=shape.columns * grad.columns)
        sums, sums_bytes = self.sums(block)
        sizes = (
            images * x.images + self.depth * x.rows + self.input_grain * self.size,
            0 if self.reads_grad_in_place else images * grad.images + self.output_grain * self.size,
            sums_bytes,
            math.prod(self.chunk) * self.pixel_bytes,
        )
        ends = np.cumsum([round_up(size, LINE_BYTES) for size in sizes]).tolist()
        return _Scratch(
            x, self.problem.out.strides if self.reads_grad_in_place else grad, sums, ends
        )

    def halvings(self, whole: Extent) -> Iterator[Extent]:
        """Ever smaller blocks. Their channels must be consecutive, so groups are divided first."""
        block = whole._replace(images=1)
        while True:
            yield block
            if block.groups > 1:
                axis, grain = 2, self.group_grain
            elif (
                block.outputs > max(self.output_grain, block.rows // 2)
                or block.rows <= self.input_grain
            ):
                axis, grain = 0, self.output_grain
            else:
                axis, grain = 3, self.input_grain
            half = round_up(ceil_div(whole[axis], 2 * ceil_div(whole[axis], block[axis])), grain)
            if half >= block[axis]:
                return
            block = block._replace(**{Extent._fields[axis]: half})

    def blocks(self, workers: int) -> Grid:
        """Smaller blocks share the work more evenly, but each stages both factors again."""
        whole = Extent(self.outputs, self.splits, self.problem.groups, self.shape.channels, 1)
        spread = math.prod(self.problem.options.stride)

        def pixel_cycles(block: Extent) -> float:
            tasks = math.prod(map(ceil_div, whole, block))
            summing = math.prod(block) * self.problem.area / 2
            inputs = max(block.groups * block.rows, self.lanes * self.problem.x.is_interleaved)
            staged = block.groups * block.outputs + inputs * spread + self.lanes
            fullness = math.prod(whole) / math.prod(block) / tasks
            return finish_time(summing + _STAGING_CYCLES * staged, tasks, workers, fullness)

        blocks = list(self.halvings(whole))
        fitting = [block for block in blocks if self.scratch(block).starts[-1] <= self.budget]
        return Grid(whole, min(fitting or blocks[-1:], key=pixel_cycles))

    def schedule(self, available: int) -> Splits:
        problem, tables, precision = self.problem, Tables(), self.problem.types.precision
        cycles = math.prod(self.shape) * math.prod(self.pixels) / self.lanes
        grid = self.blocks(workers := threads.worthwhile(cycles, available))
        scratch, (rows, columns) = self.scratch(grid.block), self.lines
        staged, slides = scratch.x, problem.slides
        between = staged._replace(
            rows=staged.rows * rows.advance, columns=staged.columns * columns.advance
        )
        cells = (
            np.arange(grid.block.rows)[:, None, None] * staged.channels
            + np.array(rows.tap_cells)[:, None] * staged.rows
            + np.array(columns.tap_cells) * staged.columns
        )
        x = staging.staging(tables, problem.x, slides, self.lines, staged, problem.types, precision)
        grad = (
            0
            if self.reads_grad_in_place
            else grad_staging(tables, problem, self.chunk, scratch.grad, precision)
        )
        details = WeightGrad(
            grid=grid,
            chunks=Grid(self.pixels, self.chunk),
            chunk_count=self.chunk_count,
            stage=stage(),
            x=Factor(x, 0, between, self.staged_at_once(problem.x, self.x_interleaved)),
            grad=Factor(
                grad,
                scratch.starts[0],
                scratch.grad,
                self.staged_at_once(problem.out, self.grad_interleaved),
            ),
            pixels=scratch.starts[2],
            copy=staging.copier(precision),
            zero=tables.add([0]),
            cleared=scratch.starts[1] // self.size * self.reads_leftovers(),
            sums=scratch.starts[1],
            sums_strides=scratch.sums,
            kernel_rows=problem.rows.taps,
            kernel_columns=problem.columns.taps,
            out=results(problem),
            **self.tile(tables, grid.block, between, scratch.grad, cells),
        )
        tasks = math.prod(map(ceil_div, *grid))
        blocking = Blocking(grid.block, tasks, min(workers, tasks), cycles / workers)
        work = jobs.Work(weight_grad(self.size), details, tables, blocking, scratch.starts[3])
        return Splits(self.splits, work)

    @abstractmethod
    def reads_leftovers(self) -> bool:
        """Whether tiles multiply bytes of scratch that nothing has written."""
