"""Plan the direct sum for small depthwise kernels on arrays that need no conversion."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from ...kernels.cpu.conv.stencil import (
    ChannelStencil,
    Patch,
    PixelStencil,
    Stencil,
    channel_stencil,
    pixel_stencil,
)
from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.tiles import COLUMN_ROWS
from ...kernels.ir.layout import Routine, size_of
from ...kernels.rules import padding, summation
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import ceil_div, round_up
from ...program.schedule import Declined
from ..costs import Counts
from ..engine import footprints, jobs, staging
from ..engine.blocking import LONGEST_TASK
from ..engine.packing import Packing, interleaved_panel, panels_of
from .arrangements import count_columns
from .planner import Planner

_TALLEST = 7  # a taller kernel's rows outnumber the ways of a cache set
_LONGEST_TABLE = 1 << 18
_MOST_PATCHES = 1 << 10


class _Stencil(Planner):
    longest = LONGEST_TASK
    most_bytes = target.L2_BYTES // 4
    length: int  # of the axis along which vectors lie

    def __init__(self, problem: Problem, available: int) -> None:
        x, rows = problem.x, problem.rows
        if problem.inputs > 1:
            raise Declined("a group has several input channels")
        if rows.taps > _TALLEST or problem.area > summation.SMALL_AREA:
            raise Declined("the kernel is too large")
        if rows.stride > 1:
            raise Declined("the kernel is strided")
        if rows.sides or problem.columns.sides:
            raise Declined("an axis has two kinds of border")
        if problem.converts_x or problem.converts_sums:
            raise Declined("x or the result must be converted")
        super().__init__(problem, available, problem.sum_type.itemsize)
        self.band = COLUMN_ROWS * rows.dilation  # the rows that a set of interlocking strips covers
        if problem.options.activation:  # which passes over the block again, best in long rows
            self.largest = self.whole._replace(rows=4 * self.band)
        row_bytes = (x.shape.columns - 1) * abs(x.strides.columns) + x.shape.channels * self.size
        is_filled = rows.mode == "constant" and max(rows.before, rows.after) > 0
        self.filled_cells = ceil_div(row_bytes, self.size) * is_filled
        self.arrange()
        if max(rows.padded, self.band, self.filled_cells) > _LONGEST_TABLE:
            self.unfit = "the image is too long for its tables"

    @abstractmethod
    def arrange(self) -> None: ...

    @abstractmethod
    def count_tiles(self, counts: Counts, block: Extent, strips: int) -> int:
        """Count what only this kind of tile does, and return how many the strips take."""

    @abstractmethod
    def details(self, tables: Tables, common: Stencil) -> Any: ...

    @abstractmethod
    def compile(self) -> Routine: ...

    def count(self, counts: Counts, block: Extent) -> int:
        problem, (rows, columns) = self.problem, self.problem.slides
        bands, rest = divmod(block.rows, self.band)
        strips = block.images * (bands * rows.dilation + min(rest, rows.dilation))
        tiles = self.count_tiles(counts, block, strips)
        count_columns(counts, tiles * columns.taps, rows.taps, shares_rows=True, is_aligned=False)
        reach = COLUMN_ROWS + rows.taps - 1
        if reach > target.SET_LINES and problem.x.strides.rows % target.SET_BYTES == 0:
            counts.conflicts += tiles * columns.taps * reach
        self.count_stores(
            counts, tiles * min(COLUMN_ROWS, ceil_div(block.rows, rows.dilation)), self.length
        )
        shape = Axes(block.images, block.groups * block.outputs, block.rows, block.columns)
        self.count_arrays(counts, block)
        self.count_finishing(counts, shape, None)
        kept = math.prod(shape) * self.size if problem.options.activation else 0
        counts.touch(kept, kept)
        return kept

    def schedule(self) -> jobs.Schedule:
        problem, tables = self.problem, Tables()
        rows, columns, dtype = problem.rows, problem.columns, problem.sum_type
        sources, filled_row = staging.source_indices(rows), np.full(self.filled_cells, rows.fill)
        activates = bool(problem.options.activation)
        common = Stencil(
            grid=Grid(self.whole, self.blocking.block),
            x=problem.x.strides,
            out=problem.out.strides,
            width=columns.taps,
            rows=tables.add(np.append(sources, [sources[-1]] * self.band)),  # for the last strips
            filled_row=staging.constants(tables, filled_row, dtype, dtype, self.size),
            fill=staging.constants(tables, [columns.fill], dtype, dtype),
            finishing=staging.finishing(tables, problem, None, dtype) if activates else 0,
        )
        work = jobs.Work(self.compile(), self.details(tables, common), tables, self.blocking)
        prepare = Packing(self.panels)
        return jobs.Schedule(f"{self.name}, in {dtype}", work, self.panels, prepare)


class PlaneColumnsInPlace(_Stencil):
    name = "direct sum across pixels, reusing rows, in place"

    def arrange(self) -> None:
        problem, columns, lanes = self.problem, self.problem.columns, self.lanes
        if max(columns.stride, columns.dilation, problem.rows.dilation) > 1:
            raise Declined("the kernel is strided or dilated")
        self.panels, self.grain = panels_of(problem, 1), Extent(1, 1, 1, COLUMN_ROWS, 16 * lanes)
        self.length = columns.outputs
        self.inner_start = round_up(max(columns.before, 0), lanes)
        reach = min(columns.before + columns.size - columns.taps + 1, columns.outputs)
        self.inner_stop = max(self.inner_start, reach - reach % lanes)
        self.vectors = ceil_div(columns.outputs, lanes)
        self.edges = self.vectors - (self.inner_stop - self.inner_start) // lanes
        arrays = problem.x, problem.out
        if any(a.strides.columns != self.size and a.shape.columns > 1 for a in arrays):
            self.unfit = "rows are not contiguous"
        elif self.edges * columns.taps**2 > _MOST_PATCHES:
            self.unfit = "too many vectors would cross the image's edge"

    def count_tiles(self, counts: Counts, block: Extent, strips: int) -> int:
        rows, columns = self.problem.slides
        strips *= block.groups * block.outputs
        tiles = strips * ceil_div(block.columns, self.lanes)
        patches = columns.taps * (1 if columns.mode == "constant" else 1 + columns.taps / 8)
        counts.tiles += tiles
        at_edges = tiles * self.edges / self.vectors
        counts.masked_loads += at_edges * patches * (COLUMN_ROWS + rows.taps - 1)
        return tiles

    def compile(self) -> Routine:
        self.panels.compile()
        return pixel_stencil(self.size, self.problem.rows.taps)

    def patches(self, first: int) -> list[Patch]:
        """The loads that make the vector whose lane 0 is at position `first`."""
        columns, masks = self.problem.columns, dict[int, int]()
        mode = padding.mode_number(columns.mode)
        for lane in range(min(self.lanes, columns.size + columns.after - first)):
            index = padding.source_index(first + lane, columns.size, mode)
            if index != padding.FILLED:
                masks[index - lane] = masks.get(index - lane, 0) | 1 << lane
        return [Patch(start * self.size, mask) for start, mask in masks.items()]

    def details(self, tables: Tables, common: Stencil) -> PixelStencil:
        x, columns = self.problem.x, self.problem.columns
        starts = [
            *range(0, min(self.inner_start, columns.outputs), self.lanes),
            *range(self.inner_stop, columns.outputs, self.lanes),
        ]
        lists = [self.patches(s + v - columns.before) for s in starts for v in range(columns.taps)]
        ends = np.cumsum([0, *map(len, lists)]) * size_of(Patch)
        return PixelStencil(
            common=common,
            left=columns.before,
            inner_start=self.inner_start,
            inner_stop=self.inner_stop,
            edges=tables.add(tables.add(lists) + ends),
            ahead=COLUMN_ROWS * x.strides.rows * footprints.is_cold(x, self.blocking.threads),
        )


class InterleavedColumnsInPlace(_Stencil):
    name = "direct sum across depthwise channels, reusing rows, in place"

    def arrange(self) -> None:
        problem, x = self.problem, self.problem.x
        if problem.outputs > 1 or 2 * problem.groups < self.lanes:
            raise Declined("the layer is not depthwise, or has too few channels")
        if not (x.is_interleaved and problem.out.is_interleaved):
            raise Declined("channels are not last")
        self.panels, self.grain = (
            interleaved_panel(problem),
            Extent(1, 1, self.lanes, self.band, 1),
        )
        self.length = problem.groups
        is_contiguous = x.strides.channels == problem.out.strides.channels == self.size
        if not is_contiguous or x.strides.columns < 0 or x.strides.columns % self.size:
            self.unfit = "pixels are not contiguous, or are not evenly aligned"
        elif problem.columns.padded > _LONGEST_TABLE:
            self.unfit = "the image is too long for its tables"

    def count_tiles(self, counts: Counts, block: Extent, strips: int) -> int:
        rows, columns = self.problem.slides
        tiles = strips * block.columns * ceil_div(block.groups, self.lanes)
        # What neighbouring pixels share must last in cache while all their channels pass.
        counts.masked_loads += (
            strips * block.columns * (block.groups % self.lanes > 0) * columns.taps * COLUMN_ROWS
        )
        shared = (COLUMN_ROWS + 2 * rows.taps) * columns.taps * block.groups * self.size
        counts.touch(shared * strips * block.columns, shared)
        return tiles

    def compile(self) -> Routine:
        self.panels.compile()
        return channel_stencil(self.size, self.problem.rows.taps)

    def details(self, tables: Tables, common: Stencil) -> ChannelStencil:
        columns = self.problem.columns
        return ChannelStencil(
            common=common,
            columns=tables.add(staging.source_indices(columns)),
            stride=columns.stride,
            dilation=columns.dilation,
            spacing=self.problem.rows.dilation,
            tap_bytes=self.panels.row_bytes,
        )
