"""The arrangements of the direct sum. They differ in what a vector's lanes hold."""

import functools
import math

from ...kernels.cpu.engine import target, tiles
from ...kernels.cpu.engine.blocks import Extent
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.tiles import COLUMN_ROWS, Operands
from ...kernels.rules import summation
from ...kernels.rules.axes import Axes
from ...problem.geometry import ceil_div
from ...program.schedule import Declined
from ..engine.blocking import Blocking, least_wasteful
from ..engine.jobs import Work
from ..engine.packing import Panels, interleaved_panel
from ..engine.staging import pixel_list_strides
from .direct import DirectSum
from .taps import may_skip_padding


class _OuterTiles(DirectSum):
    tile_width: int

    def tile(self) -> int:
        return tiles.outer_tile(self.size, self.across_channels, self.tile_width)

    @functools.cached_property
    def heights(self) -> list[int]:
        return tiles.tile_heights(tiles.sites_per_tile(self.across_channels, self.tile_width))

    def tiles(self, block: Extent) -> float:
        return self.sites(block) / self.heights[0]

    def tile_cycles(self, block: Extent, rows: float, columns: float) -> float:
        taps, panels = self.problem.inputs * rows * columns, ceil_div(block.outputs, self.width)
        return (
            block.groups
            * panels
            * self.list_cycles(self.sites(block), taps, self.partials_of(columns))
        )

    def list_cycles(self, sites: int, taps: float, partials: float) -> float:
        def tile(height: int) -> float:
            sums = height * self.tile_width
            # A vector of pixels is unaligned, and counts twice.
            loads = height * (1 if self.across_channels else 2) + self.tile_width + 3
            return max(sums / 2, loads / 2, 4) * taps + (1.5 * sums + 20) * partials

        whole, rest = divmod(sites, self.heights[0])
        last = min(height for height in self.heights if height >= rest)
        return whole * tile(self.heights[0]) + (rest > 0) * tile(last) + 50 * partials


class ChannelVectors(_OuterTiles):
    name = "direct sum across output channels"
    across_channels = True

    def arrange(self) -> None:
        problem = self.problem
        # Turning many interleaved channels into planes can cost more than nearly empty vectors.
        is_deep = problem.x.is_interleaved and 2 * problem.inputs > self.lanes
        if (problem.outputs == 1 or 2 * problem.outputs < self.lanes) and not is_deep:
            raise Declined("too few output channels in a group to fill a vector")
        vectors = ceil_div(problem.outputs, self.lanes)
        self.tile_width = least_wasteful(vectors, target.REGISTERS // 8)
        self.width = self.tile_width * self.lanes
        # A partial sum of a larger kernel has few channels, and would use little of each line.
        wastes_lines = problem.area > 9 and 2 * problem.inputs * self.size >= target.LINE_BYTES
        repays_turning = problem.rows.outputs * problem.columns.outputs >= 32
        self.stages_interleaved = problem.x.is_interleaved and not (wastes_lines and repays_turning)

    def sums_strides(self, shape: Axes) -> Axes:
        return pixel_list_strides(shape, self.size)


class ChannelVectorsInPlace(ChannelVectors):
    """Nothing is staged if there is no padding, or only zeros that every tile skips."""

    name = "direct sum across output channels, in place"
    reads_x = True

    def arrange(self) -> None:
        super().arrange()
        problem = self.problem
        if problem.converts_x:
            raise Declined("needs a conversion")
        padded = [s for s in problem.slides if max(s.before, s.after) > 0]
        if any(slide.mode != "constant" or slide.fill for slide in padded):
            raise Declined("needs padding")
        self.is_padded = bool(padded)

    @property
    def cycles(self) -> float:
        x = self.problem.x
        is_sparse = min(abs(x.strides.channels), abs(x.strides.columns)) > 2 * self.size
        # Only narrow tiles do too little with x to repay turning it.
        needs_turning = x.is_interleaved != self.stages_interleaved and self.tile_width > 1
        if is_sparse or needs_turning or self.is_crowded() or (self.is_padded and not self.bands):
            return math.inf
        return super().cycles

    def is_crowded(self) -> bool:
        """Whether what a tile reads falls in too few cache sets."""
        problem, x, columns = self.problem, self.problem.x, self.problem.columns
        apart = x.strides.columns if x.is_interleaved else x.strides.channels
        sets = target.SET_BYTES // math.gcd(apart, target.SET_BYTES)
        if sets == 1 and problem.inputs > 8:
            return True
        across = (self.heights[0] - 1) * min(columns.stride, columns.taps) + columns.taps
        return (
            x.is_interleaved and sets < 16 and problem.rows.taps * across > target.SET_LINES * sets
        )

    def sweep_cycles(self, block: Extent) -> tuple[float, float]:
        every, skipping = super().sweep_cycles(block)
        return math.inf if self.is_padded else every, skipping

    def work(self, tables: Tables, blocking: Blocking) -> Work:
        work = super().work(tables, blocking)
        if not self.is_padded:
            return work
        staged = ChannelVectors(self.asked, self.available).work(tables, blocking)
        details = work.details._replace(if_not_finite=tables.add(staged.details))
        return work._replace(
            details=details, scratch_bytes=max(work.scratch_bytes, staged.scratch_bytes)
        )


class PixelVectors(_OuterTiles):
    name = "direct sum across pixels"
    across_channels = stages_interleaved = False

    def arrange(self) -> None:
        outputs = self.problem.outputs
        if outputs == 1 and self.problem.area > summation.SMALL_AREA:
            raise Declined("a large kernel's rows can share their loads")
        if outputs >= 4 * self.lanes and self.problem.taps >= 128:
            raise Declined("channels fill vectors better")
        panels = ceil_div(outputs, target.REGISTERS // 4)
        self.width = self.tile_width = ceil_div(outputs, panels)
        self.site_columns = self.lanes


class _ColumnTiles(DirectSum):
    site_rows = COLUMN_ROWS

    def arrange(self) -> None:
        rows = self.problem.rows
        self.by_column = rows.stride == rows.dilation == 1

    def tile(self) -> int:
        depth = self.problem.rows.taps if self.by_column else 1
        return tiles.column_tile_for(self.size, self.across_channels, depth)

    def line_step(self, staged: Axes, sums: Axes, panels: Panels) -> Operands:
        return Operands(staged.rows, self.problem.columns.taps * panels.row_bytes, sums.rows)

    def tile_cycles(self, block: Extent, rows: float, columns: float) -> float:
        shared = max(COLUMN_ROWS * rows / 2, COLUMN_ROWS + 1.5 * rows)
        column, partials = (
            shared if self.by_column else (COLUMN_ROWS + 1.5) * rows,
            self.partials_of(columns),
        )
        site = column * columns * self.problem.inputs + 3 * COLUMN_ROWS * partials
        return (self.sites(block) * site + 10) * (
            1 if self.period else block.groups
        ) + 50 * partials


class PlaneColumns(_ColumnTiles):
    name = "direct sum across pixels, reusing rows"
    across_channels = stages_interleaved = False

    def arrange(self) -> None:
        problem = self.problem
        if problem.outputs > 1:
            raise Declined("several output channels can share each input")
        super().arrange()
        self.site_columns = self.lanes


class InterleavedColumns(_ColumnTiles):
    name = "direct sum across depthwise channels, reusing rows"
    across_channels = stages_interleaved = True

    def arrange(self) -> None:
        problem = self.problem
        if problem.inputs > 1 or problem.outputs > 1:
            raise Declined("not depthwise")
        is_interleaved = problem.x.is_interleaved or problem.out.is_interleaved
        if not is_interleaved and problem.groups < self.lanes:
            raise Declined("too few planes to fill a vector")
        super().arrange()
        self.period = problem.groups
        self.joins_columns = self.period % self.lanes > 0 and self.period < 4 * self.lanes

    def grain(self) -> Extent:
        return super().grain()._replace(groups=self.period if self.joins_columns else self.lanes)

    def sites_across(self, block: Extent) -> int:
        if self.joins_columns:
            return ceil_div(block.columns * self.period, self.lanes)
        return block.columns * ceil_div(block.groups, self.lanes)

    def panels(self) -> Panels:
        return interleaved_panel(self.problem, may_skip_padding(self.problem))
