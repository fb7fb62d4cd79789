"""Plan Winograd's algorithm, for `exact=False`: the kernel's pieces, the tile and the block."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ...kernels.cpu.conv.direct import direct
from ...kernels.cpu.conv.winograd import (
    WEIGHT_TASK_CHANNELS,
    Walk,
    Weights,
    Winograd,
    transform_weights,
    winograd,
)
from ...kernels.cpu.engine import tiles
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.finish import finish
from ...kernels.cpu.engine.prefetch import STREAMS_BYTES
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import stage
from ...kernels.cpu.engine.target import L2_BYTES, LAST_CACHE_BYTES, LINE_BYTES, VECTOR_BYTES
from ...kernels.cpu.engine.tiles import Operands, Site, Tap
from ...kernels.rules import summation
from ...kernels.rules.axes import Axes
from ...kernels.rules.minimal_filtering import MOST_PRODUCTS, Filtering, gain
from ...problem.convolution import Problem
from ...problem.geometry import Slide, ceil_div, round_up
from ...program.schedule import Declined, Schedule
from ..engine import footprints, jobs, staging
from ..engine.blocking import Cost, choose_blocks, tile_count
from ..engine.packing import preparer
from .arrangements import ChannelVectors

# In float32, these keep the largest error on unit-normal data under 3e-5 of the result's RMS.
_MOST_GAIN = {4: 14, 8: math.inf}
_PARTIAL_CHANNELS = 64
_LONGEST_PIECE = 5
_LEAST_SAVING = 1.3
_DOUBT = 1.15  # a near tie goes to the direct sum
_SCRATCH_BYTES = 3 << 20


class _Cut(NamedTuple):
    """A kernel's taps along one axis, cut into pieces that slide with unit stride."""

    filtering: Filtering
    pieces: list[range]
    spacing: int  # between the outputs of a tile

    @property
    def products_per_output(self) -> float:
        return len(self.pieces) * self.filtering.products / self.filtering.outputs

    def tiles(self, outputs: int) -> int:
        return tile_count(outputs, self.spacing, self.filtering.outputs)


@functools.lru_cache(256)
def _cut(taps: int, stride: int, dilation: int, size: int, shrink: int) -> _Cut:
    """The cut with the fewest products, its tile then made `shrink` outputs shorter."""
    common = math.gcd(stride, dilation)
    phases = [range(first, taps, stride // common) for first in range(min(stride // common, taps))]

    def with_pieces_of(length: int) -> _Cut:
        fits = [Filtering(m, length) for m in range(2, MOST_PRODUCTS - length + 2) if length > 1]
        fits = [f for f in fits if gain(f) <= _MOST_GAIN[size]] or [Filtering(1, 1)]
        pieces = [phase[i : i + length] for phase in phases for i in range(0, len(phase), length)]
        return _Cut(fits[-1], pieces, dilation // common)

    lengths = range(1, min(len(phases[0]), _LONGEST_PIECE) + 1)
    best = min(map(with_pieces_of, lengths), key=lambda cut: cut.products_per_output)
    outputs, length = best.filtering
    return best._replace(filtering=Filtering(max(outputs - shrink, min(outputs, 2)), length))


class _Layout(NamedTuple):
    lines: tuple[staging.Line, staging.Line]
    staged_shape: Axes
    staged: Axes
    tiles: int
    steps: Operands
    sums_shape: Axes
    sums: Axes | None
    transformed_at: int
    sums_at: int
    end: int


class MinimalFiltering:
    def __init__(self, problem: Problem, available: int, shrink: int) -> None:
        slides = problem.slides
        if problem.options.exact:
            raise Declined("rounds by position")
        if problem.area > summation.SMALL_AREA:
            raise Declined("an FFT is faster")
        self.problem, self.available, self.size = problem, available, problem.sum_type.itemsize

        def cuts(by: int) -> list[_Cut]:
            return [_cut(s.taps, s.stride, s.dilation, self.size, by) for s in slides]

        self.cuts = down, across = cuts(shrink)
        saving = problem.area / (down.products_per_output * across.products_per_output)
        if saving < _LEAST_SAVING or (shrink and self.cuts == cuts(shrink - 1)):
            raise Declined("saves too few products")
        self.direct = ChannelVectors(problem, available)
        self.variant = self.size, down.filtering, across.filtering
        self.name = "Winograd F({}x{}, {}x{})".format(*np.transpose(self.variant[1:]).flat)
        self.products = down.filtering.products * across.filtering.products
        self.depth = len(down.pieces) * len(across.pieces) * problem.inputs
        self.partials = ceil_div(self.depth, _PARTIAL_CHANNELS)
        self.width, self.panels = self.direct.width, self.direct.panels()
        self.panel_count = problem.groups * ceil_div(problem.outputs, self.width)
        self.product_bytes = self.depth * self.panels.row_bytes
        self.weight_bytes = self.panel_count * self.products * self.product_bytes
        self.tile_steps = Operands(
            staging.spread_out(self.depth * self.size), 0, self.panels.row_bytes
        )

        sides = (cut.filtering.outputs * cut.spacing for cut in self.cuts)
        grain = Extent(self.direct.grain().outputs, 1, 1, *sides)
        whole = self.direct.whole
        self.blocking = choose_blocks(whole, grain, self.cost, available, whole._replace(groups=1))
        self.cycles = self.blocking.cycles * _DOUBT
        if not problem.reuses_weights:
            self.cycles += self.weight_bytes / 6 / self.blocking.threads
        if self.layout(self.blocking.block).end > 2 * _SCRATCH_BYTES:
            self.cycles = math.inf

    def layout(self, block: Extent) -> _Layout:
        problem = self.problem
        lines = (
            staging.dense_line(problem.rows, block.rows),
            staging.dense_line(problem.columns, block.columns),
        )
        shape = Axes(block.images, problem.inputs, lines[0].cells, lines[1].cells)
        staged = staging.interleaved_strides(shape, self.size)
        count = block.images * self.cuts[0].tiles(block.rows) * self.cuts[1].tiles(block.columns)
        x, _, out = (staging.spread_out(count * step + VECTOR_BYTES) for step in self.tile_steps)
        shared = max(block.images * staged.images + VECTOR_BYTES, self.products * out)
        transformed_at = round_up(shared, LINE_BYTES)
        sums_at = transformed_at + round_up(self.products * x, LINE_BYTES)
        sums_shape = Axes(block.images, block.outputs, block.rows, block.columns)
        sums = None if self.direct.sums_in_out else self.direct.sums_strides(sums_shape)
        end = sums_at + (round_up(block.images * sums.images, LINE_BYTES) if sums else 0)
        steps = Operands(x, self.product_bytes, out)
        return _Layout(
            lines, shape, staged, count, steps, sums_shape, sums, transformed_at, sums_at, end
        )

    def cost(self, block: Extent) -> Cost:
        problem, layout, lanes = self.problem, self.layout(block), self.direct.lanes
        turns = not problem.x.is_interleaved
        cycles = 1.5 * staging.copy_cycles(layout.staged_shape, self.size, True, turns)
        if layout.sums:
            turns = not problem.out.is_interleaved
            cycles += 1.5 * staging.copy_cycles(layout.sums_shape, self.size, True, turns)
        vectors = self.depth // problem.inputs * ceil_div(problem.inputs, lanes)
        cycles += 3 * layout.tiles * self.products * (vectors + ceil_div(block.outputs, lanes))
        # The share of the block's own data that no longer stays in the second-level cache.
        spill = min(1, max(0, layout.end / L2_BYTES - 1) / 3)
        multiplying = self.direct.list_cycles(layout.tiles, self.depth, self.partials)
        streamed = self.product_bytes * bool(self.weights_ahead()) + spill * layout.steps.x
        streaming = streamed / (20 if self.weight_bytes < LAST_CACHE_BYTES else 7)
        sweeps = self.products * ceil_div(block.outputs, self.width)
        cycles = cycles * (1 + spill) + sweeps * math.hypot(multiplying, streaming)
        return Cost(
            cycles + footprints.run_cycles(problem, block), layout.end * L2_BYTES // _SCRATCH_BYTES
        )

    def weights_ahead(self) -> int:
        is_cached = self.weight_bytes < L2_BYTES / 2
        return 0 if is_cached else _PARTIAL_CHANNELS * self.panels.row_bytes

    def compile(self) -> tuple[int, int]:
        self.direct.compile()
        return transform_weights(*self.variant), winograd(*self.variant)

    def weights(self, tables: Tables) -> Weights:
        problem, (down, across) = self.problem, self.cuts
        taps = np.full(
            (len(down.pieces), len(across.pieces), *(f.taps for f in self.variant[1:])), -1
        )
        for i, j in np.ndindex(taps.shape[:2]):
            u, v = down.pieces[i], across.pieces[j]
            taps[i, j, : len(u), : len(v)] = np.add.outer(np.multiply(u, problem.columns.taps), v)
        return Weights(
            problem.inputs,
            problem.area,
            self.depth // problem.inputs,
            tables.add(taps),
            self.width,
            self.panels.panel_bytes,
            self.panel_count * self.panels.panel_bytes,
            self.product_bytes,
        )

    def schedule(self) -> Schedule:
        problem, tables, block = self.problem, Tables(), self.blocking.block
        layout, weights = self.layout(block), self.weights(tables)
        slides, types, dtype = problem.slides, problem.types, problem.sum_type
        redo = self.direct.work(tables, self.blocking)

        def walk(slide: Slide, cut: _Cut) -> Walk:
            cells = [piece[0] * slide.dilation for piece in cut.pieces]
            return Walk(cut.spacing, slide.stride, slide.span, tables.add(cells), len(cells))

        x_step, _, out_step = self.tile_steps
        sweeps = self.products * self.partials * ceil_div(block.outputs, self.width)
        tiles_in_all = sweeps * ceil_div(layout.tiles, self.direct.heights[0])
        details = Winograd(
            Grid(self.direct.whole, block),
            walk(problem.rows, self.cuts[0]),
            walk(problem.columns, self.cuts[1]),
            weights,
            self.panel_count // problem.groups,
            stage(),
            staging.staging(tables, problem.x, slides, layout.lines, layout.staged, types, dtype),
            layout.staged,
            layout.transformed_at,
            layout.sums_at if layout.sums else 0,
            layout.end,
            layout.steps,
            self.tile_steps,
            tiles.outer_tile(self.size, True, self.direct.tile_width),
            tables.add([Site(i * x_step, 0, i * out_step, 1, 1) for i in range(layout.tiles)]),
            tables.add([Tap(i * self.size, i * out_step) for i in range(_PARTIAL_CHANNELS)]),
            ceil_div(self.depth, self.partials),
            layout.sums or problem.out.strides,
            finish(),
            staging.finishing(tables, problem.out, layout.sums, types, problem.options, dtype),
            footprints.ahead(tables, problem, self.blocking, tiles_in_all),
            self.weights_ahead(),
            direct(),
            tables.add(redo.details),
        )
        scratch_bytes = max(layout.end + STREAMS_BYTES, redo.scratch_bytes)
        work = jobs.Work(winograd(*self.variant), details, tables, self.blocking, scratch_bytes)
        tasks = self.panel_count * ceil_div(problem.inputs, WEIGHT_TASK_CHANNELS)
        spread = jobs.spread(tasks, self.weight_bytes / 6, self.available)
        transforming = jobs.Work(transform_weights(*self.variant), weights, tables, spread)
        prepare = preparer(self.panels, self.available, self.weight_bytes, transforming)
        name = f"{self.name}, in {dtype}"
        return jobs.schedule(problem, name, work, (self.panels, self.variant), prepare)


# From the largest tile down: small maps waste less of a small one.
ALGORITHMS = [functools.partial(MinimalFiltering, shrink=shrink) for shrink in range(3)]
