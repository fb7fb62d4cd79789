"""The direct sum for small kernels on planes that need no conversion, read where they lie."""

import math

import numpy as np

from ..kernels import padding, summation
from ..kernels.cpu import target
from ..kernels.cpu.blocks import Extent, Grid
from ..kernels.cpu.finish import finish
from ..kernels.cpu.records import Tables, size_of
from ..kernels.cpu.stencil import Patch, Stencil, stencil
from ..kernels.cpu.tiles import COLUMN_ROWS
from ..problem import Problem
from ..schedule import Declined, Schedule
from . import footprints, jobs, staging
from .blocking import Cost, ceil_div, choose_blocks, round_up
from .packing import packer, panels_of

_TALLEST = 7  # a taller kernel's rows outnumber the ways of a cache set
_LONGEST_TABLE = 1 << 16
_MOST_PATCHES = 1 << 10
_SET_BYTES = 4096  # addresses this far apart share a cache set


class InPlaceColumns:
    name = "direct sum across pixels, reusing rows, in place"

    def __init__(self, problem: Problem, available: int) -> None:
        x, out, rows, columns = problem.x, problem.out, problem.rows, problem.columns
        if problem.inputs > 1 or rows.taps > _TALLEST or problem.area > summation.SMALL_AREA:
            raise Declined("too many taps")
        if (rows.stride, rows.dilation, columns.stride, columns.dilation) != (1, 1, 1, 1):
            raise Declined("strided or dilated")
        if not x.dtype == out.dtype == problem.types.rounded == problem.sum_type:
            raise Declined("needs a conversion")
        self.problem, self.available, self.size = problem, available, x.dtype.itemsize
        self.lanes, self.panels = target.lanes(self.size), panels_of(problem, 1)

        self.inner_start = round_up(max(columns.before, 0), self.lanes)
        reach = min(columns.before + columns.size - columns.taps + 1, columns.outputs)
        self.inner_stop = max(self.inner_start, reach - reach % self.lanes)
        self.vectors = ceil_div(columns.outputs, self.lanes)
        self.edges = self.vectors - (self.inner_stop - self.inner_start) // self.lanes
        self.cycles = math.inf
        if (
            all(a.strides.columns == self.size or a.shape.columns == 1 for a in (x, out))
            and max(rows.outputs, columns.size * self.fills_rows()) <= _LONGEST_TABLE
            and self.edges * columns.taps**2 <= _MOST_PATCHES
        ):
            self.whole = Extent(problem.outputs, out.shape.images, problem.groups, *out.shape[2:])
            grain = Extent(1, 1, 1, COLUMN_ROWS, 16 * self.lanes)
            self.blocking = choose_blocks(self.whole, grain, self.cost, available)
            self.cycles = self.blocking.cycles

    def fills_rows(self) -> bool:
        rows = self.problem.rows
        return rows.mode == "constant" and max(rows.before, rows.after) > 0

    def cost(self, block: Extent) -> Cost:
        problem, height = self.problem, self.problem.rows.taps
        loads = COLUMN_ROWS + height - 1
        column = max(COLUMN_ROWS * height / 2, loads + height / 2)
        if loads > 10 and problem.x.strides.rows % _SET_BYTES == 0:
            column += 2 * loads
        patching = loads * (
            1 if problem.columns.mode == "constant" else 1 + problem.columns.taps / 8
        )
        column += patching * (0.5 if target.FREE_MASKS else 3) * self.edges / self.vectors
        vectors = ceil_div(block.columns, self.lanes)
        strip = vectors * (column * problem.columns.taps + 3 * COLUMN_ROWS) + 30
        planes = block.images * block.groups * block.outputs
        again = math.prod(block) * self.size if problem.options.activation else 0
        return Cost(planes * ceil_div(block.rows, COLUMN_ROWS) * strip, 8 * again)

    def compile(self) -> int:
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

        indices = np.arange(rows.padded) - rows.before
        for at in np.flatnonzero((indices < 0) | (indices >= rows.size)):
            indices[at] = padding.source_index(int(indices[at]), rows.size, staging.mode_of(rows))
        filled = [rows.fill] * (columns.size if self.fills_rows() else 0)
        details = Stencil(
            Grid(self.whole, self.blocking.block),
            x.strides,
            problem.out.strides,
            columns.taps,
            columns.before,
            tables.add(np.pad(indices, (0, COLUMN_ROWS), "edge")),
            staging.constants(tables, filled, dtype, dtype, self.size),
            staging.constants(tables, [columns.fill], dtype, dtype),
            self.inner_start,
            self.inner_stop,
            tables.add(tables.add(lists) + ends),
            COLUMN_ROWS * x.strides.rows * footprints.is_cold(x, self.blocking),
            finish() if problem.options.activation else 0,
            staging.finishing(tables, problem.out, None, problem.types, problem.options, dtype),
        )
        return jobs.schedule(
            problem,
            f"{self.name}, in {dtype}",
            jobs.Work(self.compile(), details, tables, self.blocking),
            self.panels,
            packer(self.panels, self.available),
        )
