"""Plan the staged direct sum: a block's scratch, its cost and its job. See arrangements.py."""

import dataclasses
import functools
import itertools
import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from ...kernels.cpu.conv.direct import Direct, Siting, direct
from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.copy import fill
from ...kernels.cpu.engine.finish import finish
from ...kernels.cpu.engine.prefetch import STREAMS_BYTES
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import stage
from ...kernels.cpu.engine.target import L2_BYTES, LINE_BYTES, VECTOR_BYTES
from ...kernels.cpu.engine.tiles import SITE_BYTES, Operands
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import ceil_div, round_up
from ...program.schedule import Schedule
from ..engine import footprints, jobs, staging
from ..engine.blocking import Blocking, Cost, choose_blocks
from ..engine.packing import Panels, packer, panels_of
from ..engine.staging import Line
from . import taps


class Scratch(NamedTuple):
    """A block's scratch."""

    lines: tuple[Line, Line]
    staged_shape: Axes
    staged: Axes
    staged_bytes: int
    sums_shape: Axes
    sums: Axes | None  # None if the sums are made in the output itself
    sums_bytes: int
    sites: int

    @property
    def scratch_bytes(self) -> int:
        return self.staged_bytes + self.sums_bytes + self.sites * SITE_BYTES


def _with_rows_joined(problem: Problem) -> Problem:
    """A pointwise problem as one long row, so that no lanes idle at the ends of short ones."""
    rows, columns, views = problem.rows, problem.columns, (problem.x, problem.out)
    if any((s.taps, s.stride, s.before, s.after) != (1, 1, 0, 0) for s in (rows, columns)):
        return problem
    if any(view.strides.rows != view.shape.columns * view.strides.columns for view in views):
        return problem
    pixels = rows.size * columns.size
    x, out = (view._replace(shape=view.shape._replace(rows=1, columns=pixels)) for view in views)
    rows, columns = rows._replace(size=1), columns._replace(size=pixels)
    return dataclasses.replace(problem, x=x, out=out, slides=(rows, columns))


class DirectSum(ABC):
    name: str
    across_channels: bool  # whether a vector's lanes are output channels, not pixels
    stages_interleaved: bool
    width = 1  # output channels that one sweep computes
    site_rows = 1
    site_columns = 1
    period = 0  # see `Siting`
    joins_columns = False
    by_column = False  # whether a tile takes a kernel column at a time, sharing its loads
    reads_x = False  # in place, with nothing staged

    def __init__(self, problem: Problem, available: int) -> None:
        self.asked, self.available = problem, available
        self.problem = problem = _with_rows_joined(problem)
        self.size = problem.sum_type.itemsize
        self.lanes = target.lanes(self.size)
        self.arrange()
        out = problem.out
        along = 1 if self.across_channels else 3
        self.sums_in_out = (
            not problem.converts_sums
            and (out.strides[along] == self.size or out.shape[along] == 1)
            and (not self.joins_columns or out.strides.columns == self.period * self.size)
        )
        self.partials = taps.partial_count(problem)
        self.whole = Extent(problem.outputs, out.shape.images, problem.groups, *out.shape[2:])

    @functools.cached_property
    def blocking(self) -> Blocking:
        return choose_blocks(self.whole, self.grain(), self.cost, self.available)

    @property
    def cycles(self) -> float:
        return self.blocking.cycles

    @abstractmethod
    def arrange(self) -> None:
        """Decline the problem, or set the attributes above."""

    @abstractmethod
    def tile(self) -> int:
        """The address of the tile's routine."""

    @abstractmethod
    def tile_cycles(self, block: Extent, rows: float, columns: float) -> float:
        """The time that tiles take on a block, if they sum so many kernel rows and columns."""

    def partials_of(self, columns: float) -> float:
        is_cut = self.partials > self.problem.inputs  # into columns, which can then be skipped
        return max(1, self.partials * (columns / self.problem.columns.taps if is_cut else 1))

    @functools.cached_property
    def bands(self) -> tuple[list[taps.Band], list[taps.Band]] | None:
        units = self.site_rows, self.whole.columns if self.joins_columns else self.site_columns
        return taps.skipping(self.problem, units, self.site_rows if self.by_column else 1)

    def sweep_cycles(self, block: Extent) -> tuple[float, float]:
        """The time that tiles take on a block: with every tap, and skipping zero padding."""
        every = self.tile_cycles(block, self.problem.rows.taps, self.problem.columns.taps)
        if self.bands is None:
            return every, math.inf
        pieces = itertools.product(*map(taps.pieces, self.bands, block[3:], self.grain()[3:]))
        return every, sum(
            often * also * self.tile_cycles(Extent(*block[:3], rows, columns), u, v)
            for (rows, often, u), (columns, also, v) in pieces
        )

    def tiles(self, block: Extent) -> float:
        """How many tiles one panel's partial sum takes."""
        return self.sites(block)

    def regions(self, block: Extent) -> list[tuple[taps.Band, taps.Band]]:
        """The regions that skip taps in zero padding; none if that does not pay."""
        every, skipping = self.sweep_cycles(block)
        return list(itertools.product(*self.bands)) if self.bands and skipping < every else []

    def grain(self) -> Extent:
        outputs = math.lcm(self.width, 1 + self.problem.types.is_complex)
        return Extent(outputs, 1, 1, self.site_rows, self.site_columns)

    def lines(self, block: Extent) -> tuple[Line, Line]:
        rows, columns = self.problem.rows, self.problem.columns
        down = staging.dense_line if self.by_column or self.reads_x else staging.any_line
        if self.joins_columns or not self.across_channels:
            return down(rows, block.rows), staging.phased_line(columns, block.columns)
        # Picking single values out of a planar row is slower than copying all of it.
        slack = math.inf if self.reads_x else 2 if self.stages_interleaved else self.lanes / 2
        return down(rows, block.rows), staging.any_line(columns, block.columns, slack)

    def sites(self, block: Extent) -> int:
        """How many sites cover one group of a block."""
        return block.images * ceil_div(block.rows, self.site_rows) * self.sites_across(block)

    def sites_across(self, block: Extent) -> int:
        return ceil_div(block.columns, self.site_columns)

    def strides(self, shape: Axes, interleaved: bool, row_multiple: int = 1) -> Axes:
        if interleaved:
            return staging.interleaved_strides(shape, self.size, self.joins_columns)
        return staging.planar_strides(shape, self.size, row_multiple)

    def sums_strides(self, shape: Axes) -> Axes:
        return self.strides(shape, self.across_channels)

    def layout(self, block: Extent) -> Scratch:
        rows, columns = lines = self.lines(block)
        shape = Axes(block.images, block.groups * self.problem.inputs, rows.cells, columns.cells)
        staged = self.strides(shape, self.stages_interleaved, self.site_columns * self.size)
        staged = self.problem.x.strides if self.reads_x else staged
        overhang = (self.site_rows - 1) * rows.advance * staged.rows + 2 * VECTOR_BYTES
        sums_shape = Axes(block.images, block.groups * block.outputs, block.rows, block.columns)
        sums = None if self.sums_in_out else self.sums_strides(sums_shape)
        return Scratch(
            lines,
            shape,
            staged,
            0 if self.reads_x else round_up(block.images * staged.images + overhang, LINE_BYTES),
            sums_shape,
            sums,
            round_up(block.images * sums.images, LINE_BYTES) if sums else 0,
            self.sites(block),
        )

    def cost(self, block: Extent) -> Cost:
        layout, x, out = self.layout(block), self.problem.x, self.problem.out
        turns = x.is_interleaved != self.stages_interleaved
        shape, read = layout.staged_shape, 0
        copying = staging.copy_cycles(shape, self.size, self.stages_interleaved, turns)
        if self.reads_x:
            # Padding is not read in place, but must fit in scratch if a weight is not finite.
            read = max(math.prod(footprints.reads(self.problem, block)), math.prod(shape) // 8)
            copying = read / self.lanes / 2
        elif turns and footprints.is_far(x):
            copying *= 3  # memory stands still meanwhile
        elif layout.lines[1].step > 4 and not (x.is_interleaved or self.stages_interleaved):
            copying += math.prod(shape)  # one value at a time
        if layout.sums:
            turns = out.is_interleaved != self.across_channels
            sums, copied = layout.sums, layout.sums_shape
            if all(s.rows == block.columns * s.columns for s in (sums, out.strides)):
                copied = copied._replace(rows=1, columns=block.rows * block.columns)
            copying += staging.copy_cycles(copied, self.size, self.across_channels, turns)
        weight_bytes = block.groups * block.outputs * self.problem.taps * self.size
        cycles = (
            copying * staging.cache_penalty(layout.scratch_bytes)
            + min(self.sweep_cycles(block))
            + weight_bytes / 24
            + footprints.run_cycles(self.problem, block)
        )
        touched = layout.scratch_bytes + read * self.size
        if self.sums_in_out and (self.partials > 1 or self.problem.options.activation):
            touched += math.prod(layout.sums_shape) * self.size
        elif self.sums_in_out and footprints.stalls_stores(out):
            touched += 2 * math.prod(layout.sums_shape) * self.size
        return Cost(cycles, touched * 2 // 3)  # sweeps walk it in order, so a little may spill

    def panels(self) -> Panels:
        return panels_of(self.problem, self.width, taps.may_skip_padding(self.problem))

    def line_step(self, staged: Axes, sums: Axes, panels: Panels) -> Operands:
        return Operands(0, 0, sums.channels * (self.lanes if self.across_channels else 1))

    def reads_leftovers(self) -> bool:
        """Whether partial tiles read scratch that nothing wrote. Subnormals there could be slow."""
        across = self.whole.columns * self.period % self.lanes or self.period % self.lanes
        return bool(
            across or self.whole.columns % self.site_columns or self.whole.rows % self.site_rows
        )

    def compile(self) -> None:
        self.tile()
        direct()
        staging.compile_transfers(self.problem, self.problem.sum_type)
        packer(self.panels(), self.available)

    def schedule(self) -> Schedule:
        name, panels = f"{self.name}, in {self.problem.sum_type}", self.panels()
        work = self.work(Tables(), self.blocking)
        return jobs.schedule(self.asked, name, work, panels, packer(panels, self.available))

    def work(self, tables: Tables, blocking: Blocking) -> jobs.Work:
        problem, panels, block = self.problem, self.panels(), blocking.block
        layout = self.layout(block)
        rows, columns = layout.lines
        staged, sums = layout.staged, layout.sums or problem.out.strides
        between = staged._replace(
            rows=staged.rows * rows.advance, columns=staged.columns * columns.advance
        )
        everything = taps.whole_band(problem.rows), taps.whole_band(problem.columns)
        regions, stretches = taps.tap_tables(
            tables,
            problem,
            [everything, *self.regions(block)],
            layout.lines,
            staged,
            panels.row_bytes,
            self.by_column,
        )
        slides, types, sum_type = problem.slides, problem.types, problem.sum_type
        sweeps = ceil_div(block.outputs, self.width) * self.partials
        tile_count = sweeps * self.tiles(block) * (1 if self.period else block.groups)
        revisits = bool(layout.sums) or self.partials > 1
        is_streamed = problem.groups * panels.group_bytes > L2_BYTES / 2
        details = Direct(
            Grid(self.whole, block),
            problem.inputs,
            0 if self.reads_x else stage(),
            -problem.rows.before * staged.rows - problem.columns.before * staged.columns,
            staging.staging(tables, problem.x, slides, layout.lines, staged, types, sum_type),
            finish(),
            staging.finishing(tables, problem.out, layout.sums, types, problem.options, sum_type),
            fill(self.size) if self.reads_leftovers() else 0,
            tables.add([0]),
            not any(slide.fill for slide in slides),
            layout.staged_bytes,
            layout.sums_bytes,
            Siting(
                self.site_rows,
                self.lanes if self.period else self.site_columns,
                self.period,
                self.joins_columns,
                self.size,
                between,
                sums,
            ),
            tables.add(regions),
            len(regions),
            tables.add(stretches),
            len(stretches),
            self.tile(),
            self.width,
            panels.panel_bytes,
            problem.taps * panels.row_bytes,
            Operands(
                problem.inputs * staged.channels,
                self.size if self.period else panels.group_bytes,
                problem.outputs * sums.channels,
            ),
            self.line_step(between, sums, panels),
            footprints.ahead(tables, problem, blocking, tile_count, revisits),
            panels.panel_bytes // self.partials & -LINE_BYTES if is_streamed else 0,
        )
        scratch_bytes = layout.scratch_bytes + STREAMS_BYTES + 8 * (len(regions) + 1)
        return jobs.Work(direct(), details, tables, blocking, scratch_bytes)
