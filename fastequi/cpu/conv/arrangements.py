"""The arrangements of the direct sum. They differ in what a vector's lanes hold."""

import math

from ...kernels.cpu.engine import target, tiles
from ...kernels.cpu.engine.blocks import Extent
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.tiles import COLUMN_ROWS, Operands
from ...kernels.ir.layout import Routine
from ...kernels.rules import summation
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import ceil_div, round_up
from ...program.schedule import Declined
from ..costs import Counts
from ..engine.blocking import Blocking
from ..engine.jobs import Work
from ..engine.packing import interleaved_panel, panels_of
from ..engine.staging import pixel_list_strides
from .direct import Coverage, DirectSum
from .taps import may_skip_padding

COMPENSATED_STEPS = 11  # multiply-adds that take as long as one step of a compensated chain
MOST_JOINED_VECTORS = 4  # a pixel with more channels wastes little of its last vector


def _least_wasteful(vectors: int, most: int = target.REGISTERS // 8) -> int:
    """The tile width that covers so many vectors with the fewest to spare, and then the widest."""
    most = max(1, min(vectors, most, target.REGISTERS // 8))
    widths = range(min(most, 2), most + 1)
    return min(widths, key=lambda width: (round_up(vectors, width), -width))


class _SiteTiles(DirectSum):
    is_depthwise = False
    crowding = 0.0  # the share of loads of x that find their cache set overfull

    def use_tiles(self, width: int) -> None:
        is_compensated = self.problem.is_compensated
        self.tile_width = width = 1 if is_compensated else width
        sites = tiles.sites_per_tile(self.across_channels, width, is_compensated)
        self.heights = tiles.tile_heights(sites)
        self.width = width * (self.lanes if self.across_channels else 1)
        self.panels = panels_of(self.problem, self.width, may_skip_padding(self.problem))
        outputs = math.lcm(self.width, 1 + self.problem.types.is_complex)
        self.grain = Extent(outputs, 1, 1, 1, self.site_columns)

    def tile(self) -> Routine:
        kind = self.is_depthwise, self.problem.is_compensated
        return tiles.outer_tile(self.size, self.across_channels, self.tile_width, *kind)

    def steps(self, staged: Axes, sums: Axes) -> tuple[Operands, Operands]:
        x, out = self.problem.inputs * staged.channels, self.problem.outputs * sums.channels
        line = sums.channels * (self.lanes if self.across_channels else 1)
        return Operands(x, self.panels.group_bytes, out), Operands(0, 0, line)

    def panel_count(self, block: Extent) -> int:
        return block.groups * ceil_div(block.outputs, self.width)

    def count_tiles(self, counts: Counts, block: Extent, cover: Coverage, regions: float) -> None:
        taps, partials = (
            self.problem.inputs * cover.rows * cover.columns,
            self.partials(cover.columns),
        )
        panels = self.panel_count(block)
        loads = self.count_lists(
            counts, self.sites(block), regions, panels * taps, panels * partials
        )
        length = self.whole.groups if self.is_depthwise else self.whole.outputs
        stores = self.sites(block) * self.tile_width * panels * partials
        self.count_stores(counts, stores, length if self.across_channels else self.whole.columns)
        if self.is_depthwise:
            counts.loads += loads * (self.tile_width - 1)
            counts.loads += 2 * loads * self.tile_width / panels * (block.groups % self.width > 0)
            counts.unaligned_loads += loads * self.tile_width * self.in_place
        elif not self.across_channels:
            counts.unaligned_loads += loads * (self.problem.columns.taps > 1)
        counts.conflicts += loads * self.crowding

    def count_lists(
        self, counts: Counts, sites: int, lists: float, taps: float, partials: float
    ) -> float:
        """Count tiles over sites in several lists, and return how often a site's input is read."""
        tallest, shortest, width = self.heights[0], self.heights[-1], self.tile_width
        rows: float
        count: float
        if lists == 1:
            whole, rest = divmod(sites, tallest)
            last = min(height for height in (0, *self.heights) if height >= rest)
            rows, count = whole * tallest + last, whole + (rest > 0)
        else:  # each list's last tile is about half full
            rows = max(sites + lists * (shortest - 1) / 2, lists * shortest)
            count = max(sites / tallest + lists / 2, lists)
        steps = COMPENSATED_STEPS if self.problem.is_compensated else 1
        counts.multiply_adds += rows * width * taps * steps
        counts.loads += (rows + count * (width + 2)) * taps  # a tap's entry is two more
        counts.tiles += count * partials
        return rows * taps


class ChannelVectors(_SiteTiles):
    name = "direct sum across output channels"
    across_channels = True

    def arrange(self) -> None:
        problem = self.problem
        # Transposing many interleaved channels can cost more than nearly empty vectors.
        is_deep = problem.x.is_interleaved and 2 * problem.inputs > self.lanes
        if (problem.outputs == 1 or 2 * problem.outputs < self.lanes) and not is_deep:
            raise Declined("a group has too few output channels to fill a vector")
        self.use_tiles(_least_wasteful(ceil_div(problem.outputs, self.lanes)))
        self.stages_interleaved = problem.x.is_interleaved

    def sums_strides(self, shape: Axes) -> Axes:
        return pixel_list_strides(shape, self.size)


class DepthwiseVectors(ChannelVectors):
    name = "direct sum across depthwise channels"
    is_depthwise = stages_interleaved = True

    def arrange(self) -> None:
        problem = self.problem
        self.take_groups_as_lanes()
        if 2 * problem.groups < self.lanes:
            raise Declined("there are too few channels to fill a vector")
        # A window of x and its weights should stay in the first-level cache from tile to tile.
        widest = target.L1_BYTES // (4 * problem.area * target.VECTOR_BYTES)
        self.use_tiles(_least_wasteful(ceil_div(problem.groups, self.lanes), widest))
        self.panels = self.panels._replace(groups=1, outputs=problem.groups)
        self.grain = Extent(1, 1, self.width, 1, 1)

    def steps(self, staged: Axes, sums: Axes) -> tuple[Operands, Operands]:
        group, line = super().steps(staged, sums)
        x = self.size if self.has_layers else group.x
        return group._replace(x=x, weight=self.panels.panel_bytes // self.width), line

    def panel_count(self, block: Extent) -> int:
        return ceil_div(block.groups, self.width)


class _InPlace(_SiteTiles):
    """Nothing is staged if there is no padding, or only zeros that every tile skips."""

    in_place = True
    staged: type[DirectSum]  # which takes over if a weight is not finite, and so padding counts

    def arrange(self) -> None:
        super().arrange()  # type: ignore[safe-super]
        problem, x, columns = self.problem, self.problem.x, self.problem.columns
        if problem.converts_x:
            raise Declined("x must be converted")
        if self.is_depthwise and x.strides.channels != self.size:
            raise Declined("a pixel's channels are not contiguous")
        padded = [s for s in problem.slides if max(s.before, s.after) > 0]
        if any(slide.mode != "constant" or slide.fill for slide in padded):
            raise Declined("the padding is not zeros")
        self.is_padded = bool(padded)

        if x.is_interleaved:  # the pixels under one tile may fall in few cache sets
            sets = target.SET_BYTES // math.gcd(x.strides.columns, target.SET_BYTES)
            across = (self.heights[0] - 1) * min(columns.stride, columns.taps) + columns.taps
            self.crowding = max(0, 1 - target.SET_LINES * sets / (problem.rows.taps * across))

    def __init__(self, problem: Problem, available: int) -> None:
        super().__init__(problem, available)
        if self.is_padded and not self.coverage.skips_all:
            self.unfit = "skipping the padding would take too many regions"
        self.fallback = self.staged(problem, available) if self.is_padded else None

    def reserved_bytes(self, block: Extent) -> int:
        return self.fallback.scratch(block).staged_bytes if self.fallback else 0

    def work(self, tables: Tables, blocking: Blocking) -> Work:
        work = super().work(tables, blocking)
        if not self.fallback:
            return work
        staged = self.fallback.work(tables, blocking)
        details = work.details._replace(if_not_finite=tables.add(staged.details))
        return work._replace(
            details=details, scratch_bytes=max(work.scratch_bytes, staged.scratch_bytes)
        )


class ChannelVectorsInPlace(_InPlace, ChannelVectors):
    name = "direct sum across output channels, in place"
    staged = ChannelVectors


class DepthwiseVectorsInPlace(_InPlace, DepthwiseVectors):
    name = "direct sum across depthwise channels, in place"
    staged = DepthwiseVectors


class PixelVectors(_SiteTiles):
    name = "direct sum across pixels"
    across_channels = stages_interleaved = False

    def arrange(self) -> None:
        outputs = self.problem.outputs
        could_share = (
            outputs == 1 and self.problem.rows.taps > 1 and not self.problem.is_compensated
        )
        if could_share and self.problem.area > summation.SMALL_AREA:
            raise Declined("the rows of so large a kernel should share their loads")
        if outputs >= 4 * self.lanes and self.problem.taps >= 128:
            raise Declined("so many output channels fill vectors better")
        self.site_columns = self.lanes
        self.use_tiles(ceil_div(outputs, ceil_div(outputs, target.REGISTERS // 4)))


class _ColumnTiles(DirectSum):
    site_rows = COLUMN_ROWS

    def arrange(self) -> None:
        if self.problem.is_compensated:
            raise Declined("a compensated sum gains nothing from sharing loads")
        rows = self.problem.rows
        self.shares_rows = rows.stride == rows.dilation == 1

    def tile(self) -> Routine:
        depth = self.problem.rows.taps if self.shares_rows else 1
        return tiles.column_tile_for(self.size, self.across_channels, depth)

    def steps(self, staged: Axes, sums: Axes) -> tuple[Operands, Operands]:
        weight = self.size if self.period else self.panels.group_bytes
        group = Operands(self.problem.inputs * staged.channels, weight, sums.channels)
        weight_row = self.problem.columns.taps * self.panels.row_bytes
        return group, Operands(staged.rows, weight_row, sums.rows)

    def count_tiles(self, counts: Counts, block: Extent, cover: Coverage, regions: float) -> None:
        sites = self.sites(block) * (1 if self.period else block.groups)
        columns = sites * self.problem.inputs * cover.columns
        is_aligned = self.period > 0 and not self.joins_columns
        count_columns(counts, columns, cover.rows, self.shares_rows, is_aligned)
        tiles = sites * self.partials(cover.columns)
        counts.tiles += tiles
        length = (
            self.period * block.columns if self.joins_columns else self.period or self.whole.columns
        )
        self.count_stores(counts, tiles * min(COLUMN_ROWS, block.rows), length)


def count_columns(
    counts: Counts, columns: float, rows: float, shares_rows: bool, is_aligned: bool
) -> None:
    """Count so many kernel columns, of `rows` taps each, under column tiles."""
    inputs = COLUMN_ROWS * rows
    if shares_rows:
        inputs = rows + (COLUMN_ROWS - 1) * math.ceil(rows / COLUMN_ROWS)
    counts.multiply_adds += columns * rows * COLUMN_ROWS
    counts.loads += columns * (2 * inputs + rows + 2)  # each input's address is one more
    counts.unaligned_loads += 0 if is_aligned else columns * inputs


class PlaneColumns(_ColumnTiles):
    name = "direct sum across pixels, reusing rows"
    across_channels = stages_interleaved = False

    def arrange(self) -> None:
        problem = self.problem
        if problem.outputs > 1:
            raise Declined("several output channels should share each input")
        super().arrange()
        self.site_columns = self.lanes
        self.panels = panels_of(problem, 1, may_skip_padding(problem))
        self.grain = Extent(1, 1, 1, COLUMN_ROWS, self.lanes)


class InterleavedColumns(_ColumnTiles):
    name = "direct sum across depthwise channels, reusing rows"
    across_channels = stages_interleaved = True

    def arrange(self) -> None:
        problem = self.problem
        self.take_groups_as_lanes()
        is_interleaved = problem.x.is_interleaved or problem.out.is_interleaved
        if not is_interleaved and problem.groups < self.lanes:
            raise Declined("there are too few planes to fill a vector")
        super().arrange()
        self.period = problem.groups
        self.joins_columns = (
            self.period % self.lanes > 0 and self.period < MOST_JOINED_VECTORS * self.lanes
        )
        self.panels = interleaved_panel(problem, may_skip_padding(problem))
        self.grain = Extent(1, 1, self.period if self.joins_columns else self.lanes, COLUMN_ROWS, 1)

    def sites_across(self, block: Extent) -> int:
        if self.joins_columns:
            return ceil_div(block.columns * self.period, self.lanes)
        return block.columns * ceil_div(block.groups, self.lanes)
