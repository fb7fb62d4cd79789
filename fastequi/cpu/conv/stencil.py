"""Plan the direct sum for small kernels on single planes that can be read in place."""

import math

import numpy as np

from ...kernels.cpu.conv.stencil import Patch, Stencil, stencil
from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.finish import finish
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.tiles import COLUMN_ROWS
from ...kernels.ir.layout import Routine, size_of
from ...kernels.rules import padding, summation
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import ceil_div, round_up
from ...program.schedule import Declined, Schedule
from ..costs import Counts
from ..engine import footprints, jobs, staging
from ..engine.blocking import LONGEST_TASK
from ..engine.packing import packer, panels_of
from .arrangements import count_columns
from .planner import Planner

_TALLEST = 7  # a taller kernel's rows outnumber the ways of a cache set
_LONGEST_TABLE = 1 << 18
_MOST_PATCHES = 1 << 10


class PlaneColumnsInPlace(Planner):
    name = "direct sum across pixels, reusing rows, in place"
    longest = LONGEST_TASK

    def __init__(self, problem: Problem, available: int) -> None:
        rows, columns = problem.rows, problem.columns
        if problem.inputs > 1:
            raise Declined("a group has several input channels")
        if rows.taps > _TALLEST or problem.area > summation.SMALL_AREA:
            raise Declined("the kernel is too large")
        if (rows.stride, rows.dilation, columns.stride, columns.dilation) != (1, 1, 1, 1):
            raise Declined("the kernel is strided or dilated")
        if problem.converts_x or problem.converts_sums:
            raise Declined("x or the result must be converted")
        super().__init__(problem, available, problem.sum_type.itemsize)
        lanes, self.panels = self.lanes, panels_of(problem, 1)
        self.grain = Extent(1, 1, 1, COLUMN_ROWS, 16 * lanes)
        if problem.options.activation:  # which passes over the block again, best in long rows
            self.largest = self.whole._replace(rows=4 * COLUMN_ROWS)
            self.most_bytes = target.L2_BYTES // 4

        self.inner_start = round_up(max(columns.before, 0), lanes)
        reach = min(columns.before + columns.size - columns.taps + 1, columns.outputs)
        self.inner_stop = max(self.inner_start, reach - reach % lanes)
        self.vectors = ceil_div(columns.outputs, lanes)
        self.edges = self.vectors - (self.inner_stop - self.inner_start) // lanes
        is_filled = rows.mode == "constant" and max(rows.before, rows.after) > 0
        self.filled_cells = columns.size * is_filled
        arrays = problem.x, problem.out
        if any(a.strides.columns != self.size and a.shape.columns > 1 for a in arrays):
            self.unfit = "rows are not contiguous"
        elif self.edges * columns.taps**2 > _MOST_PATCHES:
            self.unfit = "too many vectors would cross the image's edge"
        elif max(rows.padded, self.filled_cells) > _LONGEST_TABLE:
            self.unfit = "the image is too long for a table of its rows"

    def count(self, counts: Counts, block: Extent) -> int:
        problem, rows, columns = self.problem, self.problem.rows, self.problem.columns
        shape = Axes(block.images, block.groups * block.outputs, block.rows, block.columns)
        strips = shape.images * shape.channels * ceil_div(block.rows, COLUMN_ROWS)
        tiles, reach = strips * ceil_div(block.columns, self.lanes), COLUMN_ROWS + rows.taps - 1
        count_columns(counts, tiles * columns.taps, rows.taps, shares_rows=True, is_aligned=False)
        loads = tiles * columns.taps * reach
        patches = 1 if columns.mode == "constant" else 1 + columns.taps / 8
        counts.masked_loads += loads * patches * self.edges / self.vectors
        if reach > target.SET_LINES and problem.x.strides.rows % target.SET_BYTES == 0:
            counts.conflicts += loads
        counts.stores += tiles * COLUMN_ROWS
        counts.tiles += tiles + strips
        self.count_arrays(counts, block)
        self.count_finishing(counts, shape, None)
        kept = math.prod(shape) * self.size if problem.options.activation else 0
        counts.touch(kept, kept)
        return kept

    def compile(self) -> Routine:
        packer(self.panels, self.available)
        return stencil(self.size, self.problem.rows.taps)

    def patches(self, first: int) -> list[Patch]:
        """The loads that make the vector whose lane 0 is at position `first`."""
        columns, masks = self.problem.columns, dict[int, int]()
        for lane in range(min(self.lanes, columns.size + columns.after - first)):
            index = padding.source_index(first + lane, columns.size, staging.mode_of(columns))
            if index != padding.FILLED:
                masks[index - lane] = masks.get(index - lane, 0) | 1 << lane
        return [Patch(start * self.size, mask) for start, mask in masks.items()]

    def schedule(self) -> Schedule:
        problem, tables = self.problem, Tables()
        x, rows, columns, dtype = problem.x, problem.rows, problem.columns, problem.sum_type
        starts = [
            *range(0, min(self.inner_start, columns.outputs), self.lanes),
            *range(self.inner_stop, columns.outputs, self.lanes),
        ]
        lists = [self.patches(s + v - columns.before) for s in starts for v in range(columns.taps)]
        ends = np.cumsum([0, *map(len, lists)]) * size_of(Patch)
        filled_row = np.full(self.filled_cells, rows.fill)
        details = Stencil(
            grid=Grid(self.whole, self.blocking.block),
            x=x.strides,
            out=problem.out.strides,
            width=columns.taps,
            rows=tables.add(np.pad(staging.source_indices(rows), (0, COLUMN_ROWS), "edge")),
            filled_row=staging.constants(tables, filled_row, dtype, dtype, self.size),
            fill=staging.constants(tables, [columns.fill], dtype, dtype),
            left=columns.before,
            inner_start=self.inner_start,
            inner_stop=self.inner_stop,
            edges=tables.add(tables.add(lists) + ends),
            ahead=COLUMN_ROWS * x.strides.rows * footprints.is_cold(x, self.blocking.threads),
            finish=finish() if problem.options.activation else 0,
            finishing=staging.finishing(
                tables, problem.out, None, problem.types, problem.options, dtype
            ),
        )
        work = jobs.Work(self.compile(), details, tables, self.blocking)
        prepare = packer(self.panels, self.available)
        return jobs.schedule(problem, f"{self.name}, in {dtype}", work, self.panels, prepare)
