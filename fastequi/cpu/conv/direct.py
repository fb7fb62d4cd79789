"""Plan the direct sum: a block's scratch, its work and its job. See arrangements.py."""

import dataclasses
import functools
import itertools
import math
from abc import abstractmethod
from typing import NamedTuple

from ...kernels.cpu.conv.direct import Direct, Siting, direct
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.copy import fill
from ...kernels.cpu.engine.prefetch import STREAMS_BYTES
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L2_BYTES, LINE_BYTES, VECTOR_BYTES
from ...kernels.cpu.engine.tiles import SITE_BYTES, Operands
from ...kernels.ir.layout import Routine
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import ceil_div, round_up
from ...program.schedule import Declined
from ..costs import Counts
from ..engine import footprints, jobs, staging
from ..engine.blocking import LONGEST_TASK, Blocking
from ..engine.packing import Packing
from ..engine.staging import Line
from . import planner, taps

_MOST_REGIONS = 256
_MOST_TABLED_TAPS = 1 << 20  # over all regions


class _BlockScratch(NamedTuple):
    lines: tuple[Line, Line]
    staged_shape: Axes
    staged: Axes
    staged_bytes: int
    sums_shape: Axes
    sums: Axes | None  # None if the sums are made in the output itself
    sums_bytes: int


class Coverage(NamedTuple):
    """The bands whose pairs are the output's regions, and the taps that a mean output sums."""

    row_bands: list[taps.Band]
    column_bands: list[taps.Band]
    rows: float
    columns: float
    skips_all: bool = (
        False  # whether no tile reads any zero padding, which then need not be written
    )


def with_rows_joined(problem: Problem) -> Problem:
    """A pointwise problem as one long row, so that no lanes idle at the ends of short ones."""
    rows, columns, views = problem.rows, problem.columns, (problem.x, problem.out)
    if problem.area > 1 or any((s.stride, s.before, s.after) != (1, 0, 0) for s in (rows, columns)):
        return problem
    if problem.x.reading or any(
        view.strides.rows != view.shape.columns * view.strides.columns for view in views
    ):
        return problem
    pixels = rows.size * columns.size
    x, out = (view._replace(shape=view.shape._replace(rows=1, columns=pixels)) for view in views)
    rows, columns = rows._replace(size=1), columns._replace(size=pixels)
    return dataclasses.replace(problem, x=x, out=out, slides=(rows, columns))


class DirectSum(planner.Planner):
    most_bytes = L2_BYTES * 3 // 2  # sweeps walk it in order, so a little may spill
    across_channels: bool  # whether a vector's lanes are output channels, not pixels
    stages_interleaved: bool
    width = 1  # output channels of one group that a sweep computes
    site_rows = 1
    site_columns = 1
    period = 0  # see `Siting`
    joins_columns = False
    shares_rows = False  # whether a tile takes a kernel column at a time, sharing its loads
    has_layers = False  # whether lanes are a volume's groups, and each depth is staged apart
    in_place = False  # whether tiles read x itself, with nothing staged

    def __init__(self, problem: Problem, available: int) -> None:
        super().__init__(with_rows_joined(problem), available, problem.sum_type.itemsize)
        self.asked = problem
        self.arrange()
        out, along = self.problem.out, 1 if self.across_channels else 3
        self.sums_in_out = (
            not problem.converts_sums
            and (out.strides[along] == self.size or out.shape[along] == 1)
            and (not self.joins_columns or out.strides.columns == self.period * self.size)
        )
        self.weight_bytes = self.panels.groups * self.panels.group_bytes
        self.partial = problem.partial
        if problem.is_compensated:  # one sweep makes the whole sum, with no checkpoint
            self.longest = LONGEST_TASK

    @abstractmethod
    def arrange(self) -> None:
        """Decline the problem, or set the attributes above, `grain` and `panels`."""

    def take_groups_as_lanes(self) -> None:
        problem, depth = self.problem, self.problem.x.depth
        self.has_layers = problem.inputs > 1
        if problem.outputs > 1 or problem.inputs != (depth.slide.taps if depth else 1):
            raise Declined("the layer is not depthwise")

    @abstractmethod
    def tile(self) -> Routine: ...

    @abstractmethod
    def steps(self, staged: Axes, sums: Axes) -> tuple[Operands, Operands]:
        """A `Sweep`'s `group_step` and `line_step`."""

    @abstractmethod
    def count_tiles(self, counts: Counts, block: Extent, cover: Coverage, regions: float) -> None:
        """Count the tiles of a block that meets so many regions."""

    def partials(self, columns: float) -> float:
        """The partial sums of an output that sums so many kernel columns."""
        cuts = max(1, columns / self.partial.columns)
        return ceil_div(self.problem.inputs, self.partial.channels) * cuts

    def count_sweeps(self, counts: Counts, block: Extent, cover: Coverage) -> None:
        regions = 1.0
        for bands, side in zip(cover[:2], block[3:], strict=True):
            regions *= 1 + (len(bands) - 1) / ceil_div(bands[-1].stop, side)
        counts.calls += regions * self.partials(cover.columns) * ceil_div(block.outputs, self.width)
        counts.sites += self.sites(block)
        self.count_tiles(counts, block, cover, regions)

    @functools.cached_property
    def coverage(self) -> Coverage:
        """Regions that skip the taps in zero padding if that pays, and otherwise one region."""
        rows, columns = self.problem.slides
        plain = Coverage(
            [taps.whole_band(rows)], [taps.whole_band(columns)], rows.taps, columns.taps
        )
        if not taps.may_skip_padding(self.problem):
            return plain
        height, width = self.site_rows, columns.outputs if self.joins_columns else self.site_columns
        down = taps.skipping_bands(rows, height, height if self.shares_rows else 1)
        across = taps.skipping_bands(columns, width)
        tabled = self.problem.taps / self.partials(1)  # for each region
        if len(down) * len(across) > min(_MOST_REGIONS, _MOST_TABLED_TAPS / tabled):
            return plain

        def cycles(cover: Coverage) -> float:
            counts = Counts()
            self.count_sweeps(counts, self.whole._replace(images=min(self.whole.images, 2)), cover)
            return counts.cycles

        means = taps.mean_taps(down), taps.mean_taps(across)
        skipping = Coverage(down, across, *means, skips_all=height == width == 1)
        return skipping if self.in_place else min(plain, skipping, key=cycles)

    @property
    def skips(self) -> bool:
        cover = self.coverage
        return cover.skips_all or cover.rows * cover.columns < self.problem.area

    def reserved_bytes(self, block: Extent) -> int:
        return self.scratch(block).staged_bytes if self.coverage.skips_all else 0

    def sites(self, block: Extent) -> int:
        """How many sites cover one group of a block."""
        return block.images * ceil_div(block.rows, self.site_rows) * self.sites_across(block)

    def sites_across(self, block: Extent) -> int:
        return ceil_div(block.columns, self.site_columns)

    def lines(self, block: Extent) -> tuple[Line, Line]:
        rows, columns = self.problem.rows, self.problem.columns
        down = staging.dense_line if self.shares_rows or self.in_place else staging.any_line
        across = down
        if self.joins_columns or not self.across_channels:
            across = staging.phased_line  # a vector holds neighbouring outputs' inputs
        elif not self.in_place:
            across = staging.any_line
        return down(rows, block.rows), across(columns, block.columns)

    def strides(self, shape: Axes, interleaved: bool, row_multiple: int = 1) -> Axes:
        if interleaved:
            return staging.interleaved_strides(shape, self.size, self.joins_columns)
        return staging.planar_strides(shape, self.size, row_multiple)

    def sums_strides(self, shape: Axes) -> Axes:
        return self.strides(shape, self.across_channels)

    def scratch(self, block: Extent) -> _BlockScratch:
        rows, columns = lines = self.lines(block)
        shape = Axes(block.images, block.groups * self.problem.inputs, rows.cells, columns.cells)
        staged, staged_bytes = self.problem.x.strides, 0
        if not self.in_place:
            staged = self.strides(shape, self.stages_interleaved, self.site_columns * self.size)
            if self.has_layers:
                layer = self.strides(shape._replace(channels=block.groups), True)
                staged = layer._replace(
                    images=self.problem.inputs * layer.images, channels=layer.images
                )
            # Tiles at the block's edge read rows and lanes that they do not keep.
            overhang = (self.site_rows - 1) * rows.advance * staged.rows + 2 * VECTOR_BYTES
            staged_bytes = round_up(block.images * staged.images + overhang, LINE_BYTES)
        sums_shape = Axes(block.images, block.groups * block.outputs, block.rows, block.columns)
        sums = None if self.sums_in_out else self.sums_strides(sums_shape)
        return _BlockScratch(
            lines=lines,
            staged_shape=shape,
            staged=staged,
            staged_bytes=staged_bytes,
            sums_shape=sums_shape,
            sums=sums,
            sums_bytes=round_up(block.images * sums.images, LINE_BYTES) if sums else 0,
        )

    def count(self, counts: Counts, block: Extent) -> int:
        problem, scratch, cover = self.problem, self.scratch(block), self.coverage
        self.count_arrays(counts, block)
        shape, input_bytes = scratch.staged_shape, scratch.staged_bytes
        if self.in_place:
            input_bytes = math.prod(footprints.runs(problem.x, footprints.reads(problem, block)))
        else:
            if cover.skips_all and problem.rows.mode == problem.columns.mode:
                shape = Axes(*shape[:2], *map(min, shape[2:], problem.x.shape[2:]))
                input_bytes = math.prod(shape) * self.size
            staged = scratch.staged
            if self.has_layers:
                shape = Axes(block.images * problem.inputs, block.groups, *shape[2:])
                staged = staged._replace(images=staged.channels, channels=self.size)
            self.count_staging(counts, shape, staged, scratch.lines[1].step)
        self.count_sweeps(counts, block, cover)
        self.count_finishing(counts, scratch.sums_shape, scratch.sums)

        # Each panel passes over the input, and each partial sum over its panel's sums.
        panels, partials = ceil_div(block.outputs, self.width), self.partials(cover.columns)
        sums_bytes = math.prod(scratch.sums_shape) * self.size
        finishes = bool(scratch.sums) + bool(problem.options.activation)
        kept = input_bytes + self.sites(block) * SITE_BYTES
        if finishes or partials > 1 or footprints.stalls_stores(problem.out):
            kept += sums_bytes
        # What is prefetched for the next block shares the cache.
        among = kept + (input_bytes + sums_bytes) * footprints.is_cold(problem.x, self.available)
        counts.touch(input_bytes * (panels + (not self.in_place)) + sums_bytes * finishes, among)
        counts.touch(sums_bytes * (partials - 1), kept / panels)
        share = block.groups * block.outputs / (problem.groups * problem.outputs)
        counts.touch(self.weight_bytes * share, self.weight_bytes + kept)
        return kept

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
        self.panels.compile()

    def schedule(self) -> jobs.Schedule:
        name = (
            f"{self.name}, in {'compensated ' * self.problem.is_compensated}{self.problem.sum_type}"
        )
        work = self.work(Tables(), self.blocking)
        return jobs.Schedule(name, work, self.panels, Packing(self.panels))

    def work(self, tables: Tables, blocking: Blocking) -> jobs.Work:
        problem, panels, block, cover = self.problem, self.panels, blocking.block, self.coverage
        x, out, types, sum_type = problem.x, problem.out, problem.types, problem.sum_type
        scratch = self.scratch(block)
        rows, columns = lines = scratch.lines
        staged, sums = scratch.staged, scratch.sums or out.strides
        between = staged._replace(
            rows=staged.rows * rows.advance, columns=staged.columns * columns.advance
        )
        bands = [(taps.whole_band(problem.rows), taps.whole_band(problem.columns))]
        if self.skips:
            bands += itertools.product(cover.row_bands, cover.column_bands)
        regions = taps.regions(
            tables, problem, bands, lines, staged, panels.row_bytes, self.shares_rows
        )
        group_step, line_step = self.steps(between, sums)
        counts = Counts()
        self.count_sweeps(counts, block, cover)
        revisits_out = bool(scratch.sums) or self.partials(cover.columns) > 1
        is_streamed = self.weight_bytes > planner.STREAMED_BYTES
        partial_bytes = int(panels.panel_bytes / self.partials(problem.columns.taps))
        how = 0
        if not self.in_place:
            how = staging.staging(
                tables, x, problem.slides, lines, staged, types, sum_type, self.has_layers
            )
        details = Direct(
            grid=Grid(self.whole, block),
            inputs=problem.inputs,
            partial=self.partial,
            x_shift=-problem.rows.before * staged.rows - problem.columns.before * staged.columns,
            staging=how,
            finishing=staging.finishing(tables, problem, scratch.sums, sum_type),
            clear=fill(self.size) if self.reads_leftovers() else 0,
            zero=tables.add([0]),
            fills_zeros=not any(slide.fill for slide in problem.slides),
            skips_all=cover.skips_all,
            staged_bytes=scratch.staged_bytes,
            sums_bytes=scratch.sums_bytes,
            siting=Siting(
                rows=self.site_rows,
                lanes=self.lanes if self.period else self.site_columns,
                period=self.period,
                joins_columns=self.joins_columns,
                size=self.size,
                x=between,
                out=sums,
            ),
            regions=tables.add(regions),
            region_count=len(regions),
            tile=self.tile(),
            width=self.width,
            panel_bytes=panels.panel_bytes,
            channel_bytes=problem.area * panels.row_bytes,
            group_step=group_step,
            line_step=line_step,
            ahead=footprints.ahead(tables, problem, blocking, counts.tiles, revisits_out),
            weights_ahead=(partial_bytes & -LINE_BYTES) * is_streamed,
        )
        lists_bytes = STREAMS_BYTES + 8 * (len(regions) + 1) + self.sites(block) * SITE_BYTES
        scratch_bytes = scratch.staged_bytes + scratch.sums_bytes + lists_bytes
        return jobs.Work(
            task=direct(),
            details=details,
            tables=tables,
            blocking=blocking,
            scratch_bytes=scratch_bytes,
        )
