"""Plan a weight's gradient, in the tiling that its order names."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...kernels.cpu.engine import target, tiles
from ...kernels.cpu.engine.blocks import Extent
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L1_BYTES, L2_BYTES, LINE_BYTES, VECTOR_BYTES
from ...kernels.cpu.fft import fourier
from ...kernels.cpu.weight_grad.dot_tile import MOST_TAPS, DotTiling, dot_tile
from ...kernels.cpu.weight_grad.fft import SpectralTiling, add_spectra
from ...kernels.cpu.weight_grad.outer_tile import CHAIN_PIXELS, OuterTiling, TapShift, outer_sweeps
from ...kernels.ir.layout import Routine
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.dtypes import FLOAT32, FLOAT64
from ...problem.geometry import ceil_div, round_up
from ...program.reduction import adding_splits
from ...program.steps import Step
from ..costs import Counts
from ..engine import jobs, staging
from ..fft import transforms
from .order import Order, count_of, evenly, orders, tile_vectors
from .splits import SplitScratch, Tiling


def weight_gradient(step: Step, available: int) -> jobs.Planned:
    tried = orders(step.problem)
    sums, adding = adding_splits(step, tried[0].splits)
    works = (_TILINGS[order.tiling](step.problem, order).plan(available) for order in tried)
    launches = [jobs.Launch(work, (*step.operands[:2], sums)) for work in works]
    if len(launches) == 1:
        return [*launches, *adding]
    return [jobs.Script(_fft_or_else_direct, launches, (sums,)), *adding]


def _fft_or_else_direct(by_fft: Any, direct: Any, sums: Any) -> None:
    by_fft()
    if np.isnan(sums).any():
        direct()


class _OuterProducts(Tiling):
    """A vector's lanes are outputs or inputs, and the other factor's values are broadcast."""

    row_multiple = 1

    def __init__(self, problem: Problem, order: Order) -> None:
        super().__init__(problem, order, problem.types.precision)
        self.across_inputs = across_inputs = order.tiling == "inputs"
        channels = self.inputs if across_inputs else self.outputs
        self.width = tile_vectors(channels, self.lanes) * self.lanes
        self.overhangs = channels % self.width > 0
        self.x_interleaved = across_inputs or problem.x.is_interleaved
        self.grad_interleaved = not across_inputs or problem.out.is_interleaved
        if across_inputs:  # several tiles must share the staging of a block's input
            self.grain = Extent(24, 1, 1, self.width, 1)
        else:  # part of a pixel is slow to stage
            self.grain = Extent(self.width, 1, 1, 4 if self.x_interleaved else 2, 1)
        self.lines = tuple(map(staging.any_line, problem.slides, self.chunk[3:]))
        self.own_bytes = math.prod(self.chunk) * tiles.TAP_BYTES

    def count_products(self, counts: Counts, block: Extent) -> None:
        channels, others = (block.outputs, block.rows)[:: -1 if self.across_inputs else 1]
        sums = (
            block.groups * others * self.problem.area * round_up(channels, self.width) / self.lanes
        )
        vectors, pixels = self.width // self.lanes, math.prod(self.chunk)
        counts.multiply_adds += sums * pixels
        counts.loads += sums * pixels * (1 / vectors + 1 / tiles.sites_per_tile(True, vectors))
        counts.stores += sums * ceil_div(pixels, CHAIN_PIXELS)

    def sums(self, block: Extent) -> tuple[Axes, int]:
        area, width = self.problem.area, self.problem.columns.taps
        outputs = block.groups * block.outputs
        if self.across_inputs:
            tap = round_up(block.rows * self.size, VECTOR_BYTES)
            output = staging.spread_out(area * tap)
            return Axes(output, self.size, width * tap, tap), outputs * output
        tap = staging.spread_out(outputs * self.size)
        return Axes(self.size, area * tap, width * tap, tap), block.rows * area * tap

    def tile(self, tables: Tables, block: Extent, scratch: SplitScratch) -> tuple[Routine, Any]:
        cells = self.taps(block, scratch.x)
        if self.across_inputs:  # a site is an output, and the tile sweeps once for each tap
            reads, pitch = np.arange(block.outputs) * scratch.grad.channels, scratch.sums.images
            taps = enumerate(cells[0].flat)
            shifts = [TapShift(x, tap * scratch.sums.columns) for tap, x in taps]
        else:  # a site is one tap of one input
            reads, pitch, shifts = cells.ravel(), scratch.sums.columns, [TapShift(0, 0)]
        sites = np.zeros((len(reads), len(tiles.Site._fields)), int)
        for field, values in (("x", reads), ("out", np.arange(len(reads)) * pitch)):
            sites[:, tiles.Site._fields.index(field)] = values
        return outer_sweeps(self.across_inputs), OuterTiling(
            tile=tiles.outer_tile(self.size, True, self.width // self.lanes),
            width=self.width,
            sites=tables.add(sites),
            sites_per_channel=self.problem.area // len(shifts),
            shifts=tables.add(shifts),
            shift_count=len(shifts),
        )


class _DotProducts(Tiling):
    """A vector's lanes are pixels, or the groups of a depthwise layer that has its channels last.

    A tile makes `depth` sums down each of `width` kernel columns, of any of the block's inputs.
    """

    def __init__(self, problem: Problem, order: Order) -> None:
        super().__init__(problem, order, problem.types.precision)
        (rows, columns), grad = problem.slides, problem.out
        self.x_interleaved = self.grad_interleaved = across_groups = order.tiling == "groups"
        # With channels last, a block of fewer groups would use only a part of each cache line.
        groups = max(1, self.lanes // self.inputs) if problem.x.is_interleaved else 1
        inputs = self.inputs if min(groups, problem.groups) > 1 else 2  # see `Tiling.cost`
        self.grain = Extent(2, 1, groups, inputs, 1)
        along = grad.strides.channels if across_groups else grad.strides.columns
        is_as_summed = grad.dtype == problem.types.precision and not grad.depth
        self.reads_grad_in_place = is_as_summed and along == self.size
        if not problem.x.is_interleaved:
            self.most_bytes = L1_BYTES if self.inputs == self.outputs == 1 else L2_BYTES // 2
        self.depth = evenly(rows.taps, MOST_TAPS) if rows.stride == rows.dilation == 1 else 1
        self.height = round_up(rows.taps, self.depth)
        self.spare_rows, self.overhangs = self.height - rows.taps, self.height > rows.taps
        self.taps_per_input = self.height // self.depth * columns.taps
        widest = min(MOST_TAPS // self.depth, target.MOST_SITES)
        self.width = evenly(self.inputs * self.taps_per_input, widest)
        down = staging.dense_line if self.depth > 1 else staging.any_line
        across = staging.any_line if across_groups else staging.phased_line
        self.lines = down(rows, self.chunk.rows), across(columns, self.chunk.columns)

    def sum_count(self, block: Extent) -> int:
        """The sums that tiles make for one output, some of them unwanted."""
        return round_up(block.rows * self.taps_per_input, self.width) * self.depth

    def count_products(self, counts: Counts, block: Extent) -> None:
        vectors = block.groups * block.outputs * math.prod(self.chunk) / self.lanes
        counts.multiply_adds += vectors * self.sum_count(block)

    def sums(self, block: Extent) -> tuple[Axes, int]:
        count, outputs = self.sum_count(block), block.groups * block.outputs
        if self.x_interleaved:
            output, tap = self.size, staging.spread_out(round_up(outputs, self.lanes) * self.size)
            size = count * tap
        else:  # each sum is a vector, until its lanes are added
            output, tap = count * self.size, self.size
            size = round_up(outputs * count, self.lanes) * VECTOR_BYTES
        column = self.height * tap
        return Axes(output, self.problem.columns.taps * column, tap, column), size

    def tile(self, tables: Tables, block: Extent, scratch: SplitScratch) -> tuple[Routine, Any]:
        tops = self.taps(block, scratch.x)[:, :: self.depth].transpose(0, 2, 1).ravel()
        taps = tables.add(np.pad(tops, (0, self.width), "edge"))
        routine = dot_tile(self.size, self.depth, self.width, self.x_interleaved)
        return routine, DotTiling(taps, self.taps_per_input)


class _SpectralProducts(Tiling):
    """A task multiplies the spectra of one input and one output."""

    def __init__(self, problem: Problem, order: Order) -> None:
        super().__init__(problem, order, FLOAT64)
        self.grain = self.largest = Extent(1, 1, 1, 1, 1)
        self.lines = tuple(map(staging.dense_line, problem.slides, self.chunk[3:]))
        self.points = down, _ = order.cells[0] // 2, order.cells[1]  # two rows are one complex
        spectrum_bytes = transforms.spectrum_bytes(self.points, self.size)
        self.own_bytes = 3 * spectrum_bytes + down * fourier.POINT_BYTES + LINE_BYTES

    def sums(self, block: Extent) -> tuple[Axes, int]:
        row = round_up(self.problem.columns.taps, self.lanes) * FLOAT32.itemsize
        return Axes(0, 0, row, FLOAT32.itemsize), self.problem.rows.taps * row

    def count_products(self, counts: Counts, block: Extent) -> None:
        tasks = block.groups * block.outputs * block.rows
        vectors = 2 * tasks * math.prod(self.points) / self.lanes
        counts.fft_points += vectors
        counts.butterflies += vectors * sum(len(transforms.radices(side)) for side in self.points)

    def tile(self, tables: Tables, block: Extent, scratch: SplitScratch) -> tuple[Routine, Any]:
        units = 3 * sum(map(transforms.rounding_units, self.points)) + count_of(self.order.chunks)
        factors = 1 / math.prod(self.points), 1.01 * (units + 8) * 2.0**-53
        return add_spectra(), SpectralTiling(
            tile=tables.add(transforms.tile(tables, self.points, FLOAT64)),
            factors=staging.constants(tables, factors, FLOAT64, FLOAT64),
        )


_TILINGS: dict[str, Callable[[Problem, Order], Tiling]] = {
    "outputs": _OuterProducts,
    "inputs": _OuterProducts,
    "pixels": _DotProducts,
    "groups": _DotProducts,
    "spectra": _SpectralProducts,
}
