"""Plan the sums of a weight's gradient."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..arrays import c_strides
from ..dtypes import DType
from ..gradients.program import pointwise, real_shape
from ..kernels.cpu import target, tiles
from ..kernels.cpu.blocks import Extent, Grid
from ..kernels.cpu.copy import Axes
from ..kernels.cpu.dot_tile import MOST_TAPS, Steps, Walk, dot_tile
from ..kernels.cpu.records import Tables
from ..kernels.cpu.stage import stage
from ..kernels.cpu.target import L1_BYTES, L2_BYTES, LINE_BYTES, VECTOR_BYTES
from ..kernels.cpu.weight_grad import Factor, Results, Shift, WeightGrad, weight_grad
from ..problem import Problem, View
from . import jobs, staging
from .blocking import Blocking, ceil_div, round_up

_MOST_SPLITS = 64
_SPLIT_BYTES = 16 << 20  # of all the splits' weights together


def _evenly(total: int, most: int, unit: int = 1) -> int:
    """The size of the fewest equal parts of about `most` or less."""
    return min(total, round_up(ceil_div(total, ceil_div(total, max(most, 1))), unit))


class Sums(NamedTuple):
    splits: int
    run: Callable[[Any, Any, Any], None]  # of x, the output's gradient and the splits' sums
    keep_alive: Any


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


class _Arrangement(ABC):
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
        least_rows = min(height, max(8, 2 * ceil_div(problem.rows.span, problem.rows.stride)))
        columns = _evenly(width, max(self.chunk_pixels // least_rows, self.lanes), self.lanes)
        rows = _evenly(height, max(self.chunk_pixels // columns, least_rows))
        self.chunk = Extent(
            1, _evenly(images, self.chunk_pixels // (rows * columns)), 1, rows, columns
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

    def blocks(self, workers: int) -> Grid:
        """Halve the block until it fits the cache and the threads have equal work."""
        whole = Extent(self.outputs, self.splits, self.problem.groups, self.shape.channels, 1)
        block = whole._replace(images=1)
        while True:
            tasks = math.prod(map(ceil_div, whole, block))
            fullness = math.prod(whole) / math.prod(block) / round_up(tasks, workers)
            is_even = workers == 1 or fullness > 0.9 or tasks > 8 * workers
            if is_even and self.scratch(block).starts[-1] <= self.budget:
                return Grid(whole, block)
            # A block's channels must be consecutive, so only a single group is divided.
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
                return Grid(whole, block)
            block = block._replace(**{Extent._fields[axis]: half})

    def schedule(self, available: int) -> Sums:
        problem, tables, precision = self.problem, Tables(), self.problem.types.precision
        cycles = math.prod(self.shape) * math.prod(self.pixels) / self.lanes
        grid = self.blocks(workers := threads.worthwhile(cycles, available))
        scratch, (rows, columns) = self.scratch(grid.block), self.lines
        staged, slides = scratch.x, (problem.rows, problem.columns)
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
        run, *_ = jobs.launcher(
            jobs.Work(weight_grad(self.size), details, tables, blocking, scratch.starts[3])
        )
        return Sums(self.splits, run, tables)

    @abstractmethod
    def reads_leftovers(self) -> bool:
        """Whether tiles multiply bytes of scratch that nothing has written."""


def _tile_vectors(channels: int, lanes: int) -> int:
    return _evenly(ceil_div(channels, lanes), target.REGISTERS // 8)


class _OuterTiles(_Arrangement):
    """A vector's lanes are channels of one factor, and the other's values are broadcast."""

    chunk_pixels, split_pixels, budget, pixel_bytes = 512, 1024, L2_BYTES, tiles.TAP_BYTES
    width: int

    def fields(self, tables: Tables, offsets: Any, pitch: int) -> dict[str, int]:
        """For sites at these offsets, whose sums lie `pitch` bytes apart."""
        sites = np.zeros((len(offsets), len(tiles.Site._fields)), int)
        for field, values in (("x", offsets), ("out", np.arange(len(offsets)) * pitch)):
            sites[:, tiles.Site._fields.index(field)] = values
        tile = tiles.outer_tile(self.size, True, self.width // self.lanes)
        return {"tile": tile, "width": self.width, "taps": tables.add(sites)}


class _OutputTiles(_OuterTiles):
    """A vector's lanes are output channels."""

    def arrange(self) -> None:
        self.width = self.output_grain = _tile_vectors(self.outputs, self.lanes) * self.lanes
        self.x_interleaved = self.problem.x.is_interleaved

    def reads_leftovers(self) -> bool:
        return self.outputs % self.width > 0

    def sums(self, block: Extent) -> tuple[Axes, int]:
        tap = staging.spread_out(block.groups * block.outputs * self.size)
        strides = Axes(self.size, self.problem.area * tap, self.shape.columns * tap, tap)
        return strides, block.rows * strides.channels

    def tile(
        self, tables: Tables, block: Extent, x: Axes, grad: Axes, cells: Any
    ) -> dict[str, int]:
        return self.fields(tables, cells.ravel(), self.sums(block)[0].columns) | {
            "shifts": tables.add(Shift(0, 0)),
            "taps_per_channel": self.problem.area,
        }


class _InputTiles(_OuterTiles):
    """A vector's lanes are input channels."""

    def arrange(self) -> None:
        self.width = self.input_grain = _tile_vectors(self.shape.channels, self.lanes) * self.lanes
        self.grad_interleaved = self.problem.out.is_interleaved
        self.output_grain = 24  # several tiles must share the staging of a block's input
        self.chunk_pixels //= math.prod(self.problem.options.stride)

    def reads_leftovers(self) -> bool:
        return self.shape.channels % self.width > 0

    def sums(self, block: Extent) -> tuple[Axes, int]:
        tap = round_up(block.rows * self.size, VECTOR_BYTES)
        output = staging.spread_out(self.problem.area * tap)
        strides = Axes(output, self.size, self.shape.columns * tap, tap)
        return strides, block.groups * block.outputs * output

    def tile(
        self, tables: Tables, block: Extent, x: Axes, grad: Axes, cells: Any
    ) -> dict[str, int]:
        sums = self.sums(block)[0]
        shifts = [Shift(cell, tap * sums.columns) for tap, cell in enumerate(cells[0].flat)]
        return self.fields(tables, np.arange(block.outputs) * grad.channels, sums.images) | {
            "across_inputs": True,
            "shifts": tables.add(shifts),
            "shift_count": len(shifts),
            "taps_per_channel": 1,
        }


class _DotTiles(_Arrangement):
    """A vector's lanes are pixels, or the channels of a depthwise layer that has them last."""

    split_pixels = 8192

    def arrange(self) -> None:
        problem, rows = self.problem, self.problem.rows
        is_depthwise = self.outputs == self.shape.channels == 1
        interleaved = is_depthwise and problem.x.is_interleaved and 2 * problem.groups >= self.lanes
        self.x_interleaved = self.grad_interleaved = interleaved
        self.across_pixels = not interleaved
        self.group_grain = self.lanes if interleaved else 1
        if interleaved:
            self.chunk_pixels, self.budget = 512, L2_BYTES
        elif problem.x.is_interleaved and 4 * self.shape.channels <= self.lanes:
            # A block of fewer groups would use a part of each cache line that it turns.
            self.group_grain = self.lanes // self.shape.channels
            self.chunk_pixels, self.budget = 2048, L2_BYTES
        elif is_depthwise:
            self.chunk_pixels, self.budget = 8192, L1_BYTES
        else:
            self.chunk_pixels, self.budget = 2048, L2_BYTES // 2
        grad = problem.out
        along = grad.strides.channels if interleaved else grad.strides.columns
        self.reads_grad_in_place = grad.dtype == problem.types.precision and along == self.size
        if rows.stride == rows.dilation == 1:
            self.depth = _evenly(rows.taps, MOST_TAPS)
        self.height = round_up(rows.taps, self.depth)
        self.taps_per_input = self.height // self.depth * problem.columns.taps
        widest = min(MOST_TAPS // self.depth, target.MOST_SITES)
        self.width = _evenly(self.shape.channels * self.taps_per_input, widest)

    def reads_leftovers(self) -> bool:
        return self.height > self.problem.rows.taps

    def sum_count(self, block: Extent) -> int:
        """The sums that tiles make for one output channel, some of them unwanted."""
        return round_up(block.rows * self.taps_per_input, self.width) * self.depth

    def sums(self, block: Extent) -> tuple[Axes, int]:
        count, channels = self.sum_count(block), block.groups * block.outputs
        if self.x_interleaved:
            channel, tap = self.size, staging.spread_out(round_up(channels, self.lanes) * self.size)
            size = count * tap
        else:
            channel, tap = count * self.size, self.size
            size = round_up(channels * count, self.lanes) * VECTOR_BYTES
        column = self.height * tap
        return Axes(channel, self.shape.columns * column, tap, column), size

    def tile(
        self, tables: Tables, block: Extent, x: Axes, grad: Axes, cells: Any
    ) -> dict[str, int]:
        sums, lanes = self.sums(block)[0], 1 if self.x_interleaved else self.lanes
        walk = Walk(
            self.x_interleaved,
            Steps(block.rows * x.channels, block.outputs * grad.channels),
            grad.channels,
            Steps(x.images, grad.images),
            Steps(x.rows, grad.rows),
            Steps(x.columns, grad.columns),
            block.outputs * sums.images * lanes,
            sums.images * lanes,
            sums.rows * lanes,
        )
        tops = cells[:, :: self.depth].transpose(0, 2, 1).ravel()
        return {
            "tile": dot_tile(self.size, self.depth, self.width),
            "walk": tables.add(walk),
            "taps": tables.add(np.pad(tops, (0, self.width), "edge")),
            "taps_per_channel": self.taps_per_input,
            "vector_sums": 0 if self.x_interleaved else self.sum_count(block),
        }


def _pixel_cycles(problem: Problem) -> dict[type[_Arrangement], float]:
    """The time that each arrangement takes for one pixel of one group."""
    lanes, shape = target.lanes(problem.types.precision.itemsize), real_shape(problem)
    inputs, outputs = shape.channels, shape.images // problem.groups
    spread = math.prod(problem.options.stride)

    def across(channels: int) -> float:
        """For one broadcast value. A narrow tile waits for its loads."""
        vectors = _tile_vectors(channels, lanes)
        return round_up(ceil_div(channels, lanes), vectors) / 2 * {1: 1.5, 2: 1.05}.get(vectors, 1)

    x_turn, grad_turn = (4 * n / lanes for n in (inputs * spread, outputs))
    x_last, grad_last = problem.x.is_interleaved, problem.out.is_interleaved
    cycles: dict[type[_Arrangement], float] = {}
    if 2 * outputs > lanes and outputs > 1:
        cycles[_OutputTiles] = problem.area * inputs * across(outputs) + grad_turn * (not grad_last)
    else:
        dots = 0.9 * problem.area * inputs * outputs / lanes
        cycles[_DotTiles] = dots + x_turn * x_last + grad_turn * grad_last
    if 2 * inputs > lanes and inputs > 1 and spread <= 9:
        sweeps = 1.15 * problem.area * max(outputs, 3) * across(inputs)
        cycles[_InputTiles] = sweeps + x_turn * (not x_last)
    return cycles


def direct_sums(problem: Problem, available: int, most_splits: int = _MOST_SPLITS) -> Sums:
    """`problem.out` stands for the output's gradient."""
    cycles = _pixel_cycles(problem)
    return min(cycles, key=cycles.__getitem__)(problem, most_splits).schedule(available)
