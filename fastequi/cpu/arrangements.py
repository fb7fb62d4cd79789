"""The four arrangements of the direct sum. They differ in what a vector's lanes hold."""

import functools
import itertools
import math

from ..kernels import summation
from ..kernels.cpu import target, tiles
from ..kernels.cpu.blocks import Extent
from ..kernels.cpu.copy import Axes
from ..kernels.cpu.tiles import COLUMN_ROWS, Operands
from ..schedule import Declined
from . import taps
from .blocking import ceil_div, round_up
from .direct import DirectSum, Scratch
from .packing import Panels, interleaved_panel


class _OuterTiles(DirectSum):
    tile_width: int

    def tile(self) -> int:
        return tiles.outer_tile(self.size, self.across_channels, self.tile_width)

    @functools.cached_property
    def heights(self) -> list[int]:
        return tiles.tile_heights(tiles.sites_per_tile(self.across_channels, self.tile_width))

    def tiles(self, block: Extent) -> float:
        return self.sites(block) / self.heights[0]

    def sweep_cycles(self, block: Extent, layout: Scratch) -> float:
        return block.groups * ceil_div(block.outputs, self.width) * self.panel_cycles(block)

    def panel_cycles(self, block: Extent) -> float:
        return self.list_cycles(self.sites(block), self.problem.taps, self.partials)

    def list_cycles(self, sites: int, taps: float, partials: int) -> float:
        def tile(height: int) -> float:
            sums = height * self.tile_width
            # A vector of pixels is unaligned, and counts twice.
            loads = height * (1 if self.across_channels else 2) + self.tile_width + 2
            return max(sums / 2, loads / 2, 4) * taps + (1.5 * sums + 20) * partials

        whole, rest = divmod(sites, self.heights[0])
        last = min(height for height in self.heights if height >= rest)
        return whole * tile(self.heights[0]) + (rest > 0) * tile(last) + 50 * partials


class ChannelVectors(_OuterTiles):
    name = "direct sum across output channels"
    across_channels = True

    def arrange(self) -> None:
        problem = self.problem
        if problem.outputs == 1 or 2 * problem.outputs < self.lanes:
            raise Declined("too few output channels in a group to fill a vector")
        vectors = ceil_div(problem.outputs, self.lanes)
        widths = range(min(vectors, 2), min(vectors, target.REGISTERS // 8) + 1)
        self.tile_width = min(widths, key=lambda width: (round_up(vectors, width), -width))
        self.width = self.tile_width * self.lanes
        self.stages_interleaved = problem.x.is_interleaved
        slides = problem.rows, problem.columns
        self.reads_x = (
            problem.x.is_interleaved
            and problem.x.dtype == problem.sum_type == problem.types.precision
            and not problem.types.reads_complex
            and all(max(s.before, s.after) <= 0 and s.dilation == 1 for s in slides)
        )
        self.may_skip, self.bands = taps.may_skip_padding(problem), taps.skipping(problem)

    def skipping_cycles(self, block: Extent) -> float:
        if self.bands is None:
            return math.inf
        pairs = itertools.product(*map(taps.pieces, self.bands, block[3:]))
        return sum(
            often
            * also
            * self.list_cycles(
                block.images * rows * columns, self.problem.inputs * u * v, self.partials
            )
            for (rows, often, u), (columns, also, v) in pairs
        )

    def panel_cycles(self, block: Extent) -> float:
        return min(super().panel_cycles(block), self.skipping_cycles(block))

    def regions(self, block: Extent) -> list[tuple[taps.Band, taps.Band]]:
        if self.bands is None or self.skipping_cycles(block) > super().panel_cycles(block):
            return []
        return list(itertools.product(*self.bands))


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
        self.depth = rows.taps if rows.stride == rows.dilation == 1 else 1

    def tile(self) -> int:
        return tiles.column_tile_for(self.size, self.across_channels, self.depth)

    def line_step(self, staged: Axes, sums: Axes, panels: Panels) -> Operands:
        return Operands(staged.rows, self.problem.columns.taps * panels.row_bytes, sums.rows)

    def sweep_cycles(self, block: Extent, layout: Scratch) -> float:
        column = max(COLUMN_ROWS * self.depth / 2, COLUMN_ROWS + 1.5 * self.depth)
        site = column * self.problem.taps / self.depth + 3 * COLUMN_ROWS * self.partials
        return layout.sites * site * (1 if self.period else block.groups)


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
        return interleaved_panel(self.problem)
