"""The direct sum for small depthwise kernels on arrays that need no conversion, read in place."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ...kernels.cpu.conv.stencil import (
    ChannelStencil,
    InPlace,
    Patch,
    PixelStencil,
    channel_stencil,
    pixel_stencil,
)
from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.finish import finish
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L1_BYTES, LINE_BYTES
from ...kernels.cpu.engine.tiles import COLUMN_ROWS
from ...kernels.ir.layout import size_of
from ...kernels.rules import padding, summation
from ...problem.convolution import Problem
from ...problem.geometry import ceil_div, round_up
from ...program.schedule import Declined, Schedule
from ..engine import footprints, jobs, staging
from ..engine.blocking import LONGEST_TASK, Cost, choose_blocks, tile_count
from ..engine.packing import Panels, interleaved_panel, packer, panels_of

_TALLEST = 7  # a taller kernel's rows outnumber the ways of a cache set
_LONGEST_TABLE = 1 << 18
_MOST_PATCHES = 1 << 10


class _InPlace(ABC):
    name: str
    panels: Panels
    grain: Extent
    spacing = 1  # between a tile's rows
    height: int  # kernel rows that share their loads

    def __init__(self, problem: Problem, available: int) -> None:
        x, out, rows = problem.x, problem.out, problem.rows
        if problem.inputs > 1 or problem.area > summation.SMALL_AREA:
            raise Declined("too many taps")
        if problem.converts_x or problem.converts_sums:
            raise Declined("needs a conversion")
        self.problem, self.available, self.size = problem, available, x.dtype.itemsize
        self.lanes = target.lanes(self.size)
        self.whole = Extent(problem.outputs, out.shape.images, problem.groups, *out.shape[2:])
        fills_rows = rows.mode == "constant" and max(rows.before, rows.after) > 0
        row_bytes = (x.shape.columns - 1) * abs(x.strides.columns) + x.shape.channels * self.size
        self.filled_cells = ceil_div(row_bytes, self.size) * fills_rows
        self.overhang = COLUMN_ROWS * rows.stride * rows.dilation
        table = max(rows.padded + self.overhang, self.filled_cells)
        self.cycles = math.inf
        if self.arrange() and table <= _LONGEST_TABLE:
            # An activation passes over the block again, so that should not be a tall sliver.
            tallest = 4 * self.grain.rows if problem.options.activation else self.whole.rows
            largest = self.whole._replace(rows=tallest)
            self.blocking = choose_blocks(
                self.whole, self.grain, self.cost, available, largest, LONGEST_TASK
            )
            self.cycles = self.blocking.cycles

    @abstractmethod
    def arrange(self) -> bool:
        """Decline the problem, or set the attributes above and say whether its arrays will do."""

    @abstractmethod
    def tile_cycles(self, block: Extent) -> float:
        """The time for one strip of rows of one image of a block."""

    @abstractmethod
    def task(self) -> int: ...

    @abstractmethod
    def details(self, tables: Tables, common: InPlace) -> Any: ...

    def column_cycles(self) -> float:
        """The time for one kernel column of one tile."""
        loads = COLUMN_ROWS + self.height - 1
        cycles = max(COLUMN_ROWS * self.height / 2, loads + self.height / 2)
        # The rows under a tile may all fall in one cache set.
        rows = self.problem.rows
        reach = min(COLUMN_ROWS * rows.taps, (COLUMN_ROWS - 1) * rows.stride + rows.taps)
        if reach > target.SET_LINES and self.problem.x.strides.rows % target.SET_BYTES == 0:
            cycles += min(2, self.height) * loads
        return cycles * self.problem.rows.taps / self.height

    def cost(self, block: Extent) -> Cost:
        cycles = (
            block.images
            * tile_count(block.rows, self.spacing, COLUMN_ROWS)
            * self.tile_cycles(block)
        )
        cycles += math.prod(footprints.reads(self.problem, block)) * self.size / LINE_BYTES
        again = math.prod(block) * self.size if self.problem.options.activation else 0
        return Cost(cycles + footprints.run_cycles(self.problem, block), 4 * again)

    def compile(self) -> int:
        packer(self.panels, self.available)
        return self.task()

    def schedule(self) -> Schedule:
        problem, tables = self.problem, Tables()
        x, rows, columns, dtype = problem.x, problem.rows, problem.columns, problem.sum_type
        common = InPlace(
            Grid(self.whole, self.blocking.block),
            x.strides,
            problem.out.strides,
            columns.taps,
            tables.add(np.pad(staging.source_indices(rows), (0, self.overhang), "edge")),
            staging.constants(
                tables, np.full(self.filled_cells, rows.fill), dtype, dtype, self.size
            ),
            staging.constants(tables, [columns.fill], dtype, dtype),
            finish() if problem.options.activation else 0,
            staging.finishing(tables, problem.out, None, problem.types, problem.options, dtype),
        )
        scratch_bytes = 8 * COLUMN_ROWS * rows.taps * self.problem.x.is_interleaved
        work = jobs.Work(
            self.task(), self.details(tables, common), tables, self.blocking, scratch_bytes
        )
        prepare = packer(self.panels, self.available)
        return jobs.schedule(problem, f"{self.name}, in {dtype}", work, self.panels, prepare)


class InPlacePixels(_InPlace):
    name = "direct sum across pixels, in place"

    def arrange(self) -> bool:
        problem, rows, columns = self.problem, self.problem.rows, self.problem.columns
        if rows.taps > _TALLEST:
            raise Declined("too tall")
        if (rows.stride, rows.dilation, columns.stride, columns.dilation) != (1, 1, 1, 1):
            raise Declined("strided or dilated")
        self.height, self.panels = rows.taps, panels_of(problem, 1)
        self.grain = Extent(1, 1, 1, COLUMN_ROWS, 16 * self.lanes)
        self.inner_start = round_up(max(columns.before, 0), self.lanes)
        reach = min(columns.before + columns.size - columns.taps + 1, columns.outputs)
        self.inner_stop = max(self.inner_start, reach - reach % self.lanes)
        self.vectors = ceil_div(columns.outputs, self.lanes)
        self.edges = self.vectors - (self.inner_stop - self.inner_start) // self.lanes
        return self.edges * columns.taps**2 <= _MOST_PATCHES and all(
            a.strides.columns == self.size or a.shape.columns == 1 for a in (problem.x, problem.out)
        )

    def tile_cycles(self, block: Extent) -> float:
        columns = self.problem.columns
        patches = 1 if columns.mode == "constant" else 1 + columns.taps / 8
        patching = (COLUMN_ROWS + self.height - 1) * patches * (0.5 if target.FREE_MASKS else 3)
        column = self.column_cycles() + patching * self.edges / self.vectors
        strip = ceil_div(block.columns, self.lanes) * (column * columns.taps + 3 * COLUMN_ROWS) + 30
        return block.groups * block.outputs * strip

    def task(self) -> int:
        return pixel_stencil(self.size, self.height)

    def patches(self, first: int) -> list[Patch]:
        """The loads that make the vector whose lane 0 is at position `first`."""
        columns, masks = self.problem.columns, dict[int, int]()
        for lane in range(min(self.lanes, columns.size + columns.after - first)):
            index = padding.source_index(first + lane, columns.size, staging.mode_of(columns))
            if index != padding.FILLED:
                masks[index - lane] = masks.get(index - lane, 0) | 1 << lane
        return [Patch(start * self.size, mask) for start, mask in masks.items()]

    def details(self, tables: Tables, common: InPlace) -> PixelStencil:
        x, columns = self.problem.x, self.problem.columns
        starts = [
            *range(0, min(self.inner_start, columns.outputs), self.lanes),
            *range(self.inner_stop, columns.outputs, self.lanes),
        ]
        lists = [self.patches(s + v - columns.before) for s in starts for v in range(columns.taps)]
        ends = np.cumsum([0, *map(len, lists)]) * size_of(Patch)
        edges = tables.add(tables.add(lists) + ends)
        ahead = COLUMN_ROWS * x.strides.rows * footprints.is_cold(x, self.blocking.threads)
        return PixelStencil(common, columns.before, self.inner_start, self.inner_stop, edges, ahead)


class InPlaceChannels(_InPlace):
    name = "direct sum across depthwise channels, in place"

    def arrange(self) -> bool:
        problem, x, rows = self.problem, self.problem.x, self.problem.rows
        if problem.outputs > 1 or 2 * problem.groups < self.lanes:
            raise Declined("not depthwise, or too few channels")
        if not (x.is_interleaved and problem.out.is_interleaved):
            raise Declined("channels are not last")
        self.tallest = rows.taps if rows.stride == 1 and rows.taps <= _TALLEST else 1
        # Rows that lie far apart leave most of a tile empty on a short image.
        shares = self.tallest > 1 and 3 * rows.outputs > 4 * COLUMN_ROWS * (rows.dilation - 1)
        self.height, self.spacing = (self.tallest, rows.dilation) if shares else (1, 1)
        self.panels = interleaved_panel(problem)
        self.grain = Extent(1, 1, self.lanes, COLUMN_ROWS * self.spacing, 1)
        is_contiguous = x.strides.channels == problem.out.strides.channels == self.size
        is_even = x.strides.columns > 0 and x.strides.columns % self.size == 0
        return is_contiguous and is_even and problem.columns.padded <= _LONGEST_TABLE

    def tile_cycles(self, block: Extent) -> float:
        rows, columns = self.problem.rows, self.problem.columns
        # What neighbouring columns share should still be in the first-level cache.
        shared = (
            (COLUMN_ROWS * rows.stride + 2 * rows.taps) * columns.span * block.groups * self.size
        )
        tile = self.column_cycles() * columns.taps * (1.3 if shared > L1_BYTES else 1)
        if rows.stride > 1 and footprints.is_far(self.problem.x):
            tile *= 3  # more rows at once than the chip prefetches
        return block.columns * ceil_div(block.groups, self.lanes) * (tile + 3 * COLUMN_ROWS) + 60

    def task(self) -> int:
        if self.problem.rows.dilation > 1:  # another image size may want the other
            channel_stencil(self.size, 1), channel_stencil(self.size, self.tallest)
        return channel_stencil(self.size, self.height)

    def details(self, tables: Tables, common: InPlace) -> ChannelStencil:
        rows, columns = self.problem.rows, self.problem.columns
        return ChannelStencil(
            common,
            rows.taps,
            rows.stride,
            rows.dilation,
            self.spacing,
            tables.add(staging.source_indices(columns)),
            columns.stride,
            columns.dilation,
            self.panels.row_bytes,
        )
