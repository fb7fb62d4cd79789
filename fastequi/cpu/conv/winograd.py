"""Plan Winograd's algorithm, for `exact=False`: the kernel's pieces, the tile and the block."""

import functools
import math
from typing import NamedTuple

import numpy as np

from ...kernels.cpu.conv.direct import direct
from ...kernels.cpu.conv.minimal_filtering import MOST_PRODUCTS, Filtering, gain
from ...kernels.cpu.conv.winograd import (
    WEIGHT_TASK_CHANNELS,
    TileAxis,
    Winograd,
    WinogradWeights,
    transform_weights,
    winograd,
)
from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.prefetch import STREAMS_BYTES
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import LINE_BYTES, VECTOR_BYTES
from ...kernels.cpu.engine.tiles import Operands, Site, Tap
from ...kernels.ir.layout import Routine
from ...kernels.rules import summation
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import Slide, ceil_div, round_up
from ...program.schedule import Declined
from ..costs import Counts
from ..engine import footprints, jobs, staging
from ..engine.blocking import tile_count
from ..engine.packing import Packing
from . import planner
from .arrangements import ChannelVectors

# In float32, these keep the largest error on unit-normal data under 3e-5 of the result's RMS.
_MOST_GAIN = {4: 14, 8: math.inf}
_PARTIAL_CHANNELS = 64
_LONGEST_PIECE = 5
_LEAST_SAVING = 1.3  # in products; the transforms would eat a smaller one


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
def _cut(taps: int, stride: int, dilation: int, size: int) -> _Cut:
    """The cut with the fewest products."""
    common = math.gcd(stride, dilation)
    phases = [range(first, taps, stride // common) for first in range(min(stride // common, taps))]

    def with_pieces_of(length: int) -> _Cut:
        fits = [Filtering(m, length) for m in range(2, MOST_PRODUCTS - length + 2) if length > 1]
        fits = [f for f in fits if gain(f) <= _MOST_GAIN[size]] or [Filtering(1, 1)]
        pieces = [phase[i : i + length] for phase in phases for i in range(0, len(phase), length)]
        return _Cut(fits[-1], pieces, dilation // common)

    lengths = range(1, min(len(phases[0]), _LONGEST_PIECE) + 1)
    return min(map(with_pieces_of, lengths), key=lambda cut: cut.products_per_output)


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


class LargeWinograd(planner.Planner):
    """With the largest tiles that keep the error bound."""

    name = "Winograd with large tiles"
    most_bytes = 3 << 20  # each pass over the scratch is short beside the products

    def __init__(self, problem: Problem, available: int) -> None:
        if problem.options.exact:
            raise Declined("it rounds by position, which needs exact=False")
        if problem.area > summation.SMALL_AREA:
            raise Declined("the kernel is too large")
        super().__init__(problem, available, problem.sum_type.itemsize)
        self.cuts = down, across = self.cut()
        if problem.area < _LEAST_SAVING * down.products_per_output * across.products_per_output:
            raise Declined("it would save too few products")
        self.direct = ChannelVectors(problem, available)
        self.variant = self.size, down.filtering, across.filtering
        self.name = "Winograd F({}x{}, {}x{})".format(*np.transpose(self.variant[1:]).flat)
        self.products = down.filtering.products * across.filtering.products
        self.depth = len(down.pieces) * len(across.pieces) * problem.inputs
        self.partials = ceil_div(self.depth, _PARTIAL_CHANNELS)
        self.width, self.panels = self.direct.width, self.direct.panels
        self.panel_count = problem.groups * ceil_div(problem.outputs, self.width)
        self.product_bytes = self.depth * self.panels.row_bytes
        self.weight_bytes = self.panel_count * self.products * self.product_bytes
        self.tile_steps = Operands(
            staging.spread_out(self.depth * self.size), 0, self.panels.row_bytes
        )
        sides = (cut.filtering.outputs * cut.spacing for cut in self.cuts)
        self.grain = Extent(self.direct.grain.outputs, 1, 1, *sides)
        self.largest = self.whole._replace(groups=1)
        if self.layout(self.blocking.block).end > 2 * self.most_bytes:
            self.unfit = "its smallest block needs too much scratch"

    def cut(self) -> list[_Cut]:
        return [_cut(s.taps, s.stride, s.dilation, self.size) for s in self.problem.slides]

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
        return _Layout(
            lines=lines,
            staged_shape=shape,
            staged=staged,
            tiles=count,
            steps=Operands(x, self.product_bytes, out),
            sums_shape=sums_shape,
            sums=sums,
            transformed_at=transformed_at,
            sums_at=sums_at,
            end=end,
        )

    def count(self, counts: Counts, block: Extent) -> int:
        inputs, layout = self.problem.inputs, self.layout(block)
        self.count_arrays(counts, block)
        self.count_staging(counts, layout.staged_shape, layout.staged)
        self.count_finishing(counts, layout.sums_shape, layout.sums)
        vectors = self.depth // inputs * ceil_div(inputs, self.lanes)
        vectors += ceil_div(block.outputs, self.lanes)
        counts.winograd_vectors += layout.tiles * self.products * vectors
        sweeps = self.products * ceil_div(block.outputs, self.width)
        self.direct.count_lists(
            counts, layout.tiles, 1, sweeps * self.depth, sweeps * self.partials
        )
        counts.stores += layout.tiles * sweeps * self.partials * self.direct.tile_width
        self.count_stores(
            counts,
            math.prod(layout.sums_shape) / min(self.lanes, block.outputs),
            self.whole.outputs,
        )
        counts.calls += sweeps * self.partials if self.partials > 1 else 0
        passed = 2 * layout.end + sweeps * (layout.steps.x + 2 * layout.steps.out)
        runs = 2 * sweeps * self.partials * layout.tiles  # a tile's inputs, and its products
        counts.touch(passed, layout.end, runs)
        counts.touch(sweeps * self.product_bytes, self.weight_bytes + layout.end)
        return layout.end

    def preparation(self) -> Counts:
        counts = super().preparation()
        counts.launches += 1
        counts.winograd_weights += self.weight_bytes / self.size / target.lanes(8)
        counts.touch(self.weight_bytes, self.weight_bytes)
        return counts

    def compile(self) -> tuple[Routine, Routine]:
        self.direct.compile()
        return transform_weights(*self.variant), winograd(*self.variant)

    def weights(self, tables: Tables) -> WinogradWeights:
        problem, (down, across) = self.problem, self.cuts
        taps = np.full(
            (len(down.pieces), len(across.pieces), *(f.taps for f in self.variant[1:])), -1
        )
        for i, j in np.ndindex(taps.shape[:2]):
            u, v = down.pieces[i], across.pieces[j]
            taps[i, j, : len(u), : len(v)] = np.add.outer(np.multiply(u, problem.columns.taps), v)
        return WinogradWeights(
            inputs=problem.inputs,
            area=problem.area,
            pieces=self.depth // problem.inputs,
            taps=tables.add(taps),
            width=self.width,
            packed_panel_bytes=self.panels.panel_bytes,
            start=self.panel_count * self.panels.panel_bytes,
            product_bytes=self.product_bytes,
        )

    def schedule(self) -> jobs.Schedule:
        problem, tables, block = self.problem, Tables(), self.blocking.block
        layout, weights = self.layout(block), self.weights(tables)
        slides, types, dtype = problem.slides, problem.types, problem.sum_type
        redo = self.direct.work(tables, self.blocking)

        def axis(slide: Slide, cut: _Cut) -> TileAxis:
            cells = [piece[0] * slide.dilation for piece in cut.pieces]
            return TileAxis(
                spacing=cut.spacing,
                stride=slide.stride,
                span=slide.span,
                pieces=tables.add(cells),
                piece_count=len(cells),
            )

        x_step, _, out_step = self.tile_steps
        counts = Counts()
        self.count(counts, block)
        is_streamed = self.weight_bytes > planner.STREAMED_BYTES
        details = Winograd(
            grid=Grid(self.whole, block),
            rows=axis(problem.rows, self.cuts[0]),
            columns=axis(problem.columns, self.cuts[1]),
            weights=weights,
            panels=self.panel_count // problem.groups,
            staging=staging.staging(
                tables, problem.x, slides, layout.lines, layout.staged, types, dtype
            ),
            staged=layout.staged,
            transformed_at=layout.transformed_at,
            sums_at=layout.sums_at if layout.sums else 0,
            streams_at=layout.end,
            steps=layout.steps,
            tile_steps=self.tile_steps,
            tile=self.direct.tile(),
            sites=tables.add(
                [Site(i * x_step, 0, i * out_step, 1, 1) for i in range(layout.tiles)]
            ),
            taps=tables.add([Tap(i * self.size, i * out_step) for i in range(_PARTIAL_CHANNELS)]),
            partial=ceil_div(self.depth, self.partials),
            sums=layout.sums or problem.out.strides,
            finishing=staging.finishing(tables, problem, layout.sums, dtype),
            ahead=footprints.ahead(tables, problem, self.blocking, counts.tiles),
            weights_ahead=_PARTIAL_CHANNELS * self.panels.row_bytes * is_streamed,
            direct=direct(),
            direct_details=tables.add(redo.details),
        )
        scratch_bytes = max(layout.end + STREAMS_BYTES, redo.scratch_bytes)
        work = jobs.Work(winograd(*self.variant), details, tables, self.blocking, scratch_bytes)
        tasks = self.panel_count * ceil_div(problem.inputs, WEIGHT_TASK_CHANNELS)
        spread = jobs.spread(tasks, self.preparation().cycles, self.available)
        transforming = jobs.Work(transform_weights(*self.variant), weights, tables, spread)
        prepare = Packing(self.panels, self.weight_bytes, transforming)
        name = f"{self.name}, in {dtype}"
        return jobs.Schedule(name, work, (self.panels, self.variant), prepare)


class SmallWinograd(LargeWinograd):
    """Small maps waste less of a smaller tile, and its transformed weights are fewer."""

    name = "Winograd with small tiles"

    def cut(self) -> list[_Cut]:
        def shorter(cut: _Cut) -> _Cut:
            outputs, taps = cut.filtering
            return cut._replace(filtering=Filtering(round(0.75 * outputs), taps))

        largest = super().cut()
        if (cuts := list(map(shorter, largest))) == largest:
            raise Declined("no smaller tile exists")
        return cuts
