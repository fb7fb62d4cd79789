"""Plan depthwise sums window by window: for strides, and for kernels that overhang their map."""

import math

import numpy as np
from numpy.typing import NDArray

from ...kernels.cpu.conv.windows import RUNS, Axis, Windows, windows
from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.finish import finish
from ...kernels.cpu.engine.prefetch import STREAMS_BYTES
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import LINE_BYTES, VECTOR_BYTES
from ...kernels.rules import summation
from ...kernels.rules.axes import Axes
from ...problem.arrays import View
from ...problem.convolution import Problem
from ...problem.geometry import Slide, ceil_div, round_up
from ...program.schedule import Declined, Schedule
from ..engine import footprints, jobs, staging
from ..engine.blocking import Cost, choose_blocks, least_wasteful, tile_count
from ..engine.packing import packer, panels_of
from . import taps

_LONGEST_TABLE = 1 << 16
_MOST_VECTORS = 4  # enough sums to hide the latency of an FMA


def _tap_ranges(slide: Slide) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each output's first tap, and the one after its last, outside zero padding."""
    lead = slide.before - slide.stride * np.arange(slide.outputs)
    if slide.mode != "constant":
        return np.zeros_like(lead), np.full_like(lead, slide.taps)
    first, stop = (-(-(lead + end) // slide.dilation) for end in (0, slide.size))
    return np.maximum(first, 0), np.minimum(stop, slide.taps)


class WindowByWindow:
    name = "direct sum across depthwise channels, window by window"

    def __init__(self, problem: Problem, available: int) -> None:
        self.problem, self.available, self.size = problem, available, problem.sum_type.itemsize
        x, out, lanes = problem.x, problem.out, target.lanes(self.size)
        self.slides = problem.slides
        if problem.inputs > 1 or problem.outputs > 1 or 2 * problem.groups < lanes:
            raise Declined("not depthwise, or too few channels")
        if any(slide.fill for slide in self.slides):
            raise Declined("the fill is not zero")
        self.is_large = summation.is_large(problem.rows.taps, problem.columns.taps)
        if problem.area > summation.SMALL_AREA and not self.is_large:
            raise Declined("a partial sum is neither a column nor the whole window")
        vectors = ceil_div(problem.groups, lanes)
        self.vectors = 1 if self.is_large else least_wasteful(vectors, _MOST_VECTORS)
        common = math.gcd(problem.columns.stride, problem.columns.dilation)
        self.spacing, self.shift = (
            problem.columns.dilation // common,
            problem.columns.stride // common,
        )
        self.longest_run = RUNS[-1] if self.is_large and self.shift < problem.columns.taps else 1
        self.margin = (self.longest_run - 1) * self.shift
        self.width = self.vectors * lanes
        self.panels = panels_of(problem, self.width, taps.may_skip_padding(problem))._replace(
            groups=1, outputs=problem.groups, margin_bytes=self.margin * VECTOR_BYTES
        )
        self.reads_x = not problem.converts_x and x.strides.channels == self.size
        self.sums_in_out = not problem.converts_sums and out.strides.channels == self.size
        self.whole = Extent(1, out.shape.images, problem.groups, *out.shape[2:])
        self.cycles = math.inf
        if max(slide.padded for slide in self.slides) <= _LONGEST_TABLE:
            self.ranges = [_tap_ranges(slide) for slide in self.slides]
            self.mean_taps = [float((stop - first).clip(0).mean()) for first, stop in self.ranges]
            grain = Extent(1, 1, self.width, 1, 1)
            self.blocking = choose_blocks(self.whole, grain, self.cost, available)
            self.cycles = self.blocking.cycles

    def scratch(self, block: Extent, plane: tuple[int, ...], is_needed: bool) -> tuple[Axes, int]:
        """The strides and bytes of a block's planes."""
        channels = round_up(block.groups, target.lanes(self.size))
        strides = staging.pixel_list_strides(Axes(block.images, channels, *plane), self.size)
        return strides, block.images * strides.images * is_needed

    def copy_cycles(self, array: View, block: Extent, plane: tuple[int, ...]) -> float:
        shape = Axes(block.images, block.groups, 1, math.prod(plane))
        return staging.copy_cycles(shape, self.size, True, not array.is_interleaved)

    def cost(self, block: Extent) -> Cost:
        problem, (rows, columns) = self.problem, self.mean_taps
        x, out, plane = problem.x, problem.out, problem.x.shape[2:]
        scratch_bytes = self.scratch(block, plane, not self.reads_x)[1]
        scratch_bytes += self.scratch(block, block[3:], not self.sums_in_out)[1]
        reads = math.prod(footprints.reads(problem, block)) * self.size / LINE_BYTES
        copying = reads if self.reads_x else self.copy_cycles(x, block, plane)
        copying += 0 if self.sums_in_out else self.copy_cycles(out, block, block[3:])
        window_bytes = int(rows * columns * self.size)
        # Neighbouring windows share most of their inputs and weights, if those stay in cache.
        shared = 2 * window_bytes * (self.width if self.is_large else block.groups)
        if self.is_large:
            outputs = self.run(block)
            length = min(length for length in RUNS if length >= outputs)
            reach = min(
                columns + (outputs - 1) * self.shift,
                problem.columns.size / problem.columns.dilation + 1,
            )
            tile = ((0.7 * length + 1.5) * rows + length + 12) * max(columns, reach) + 40
        else:
            tap = 1.3 * (self.vectors + 1) * staging.cache_penalty(shared)
            tile = (tap * rows + 3) * columns + 16
        cycles = tile * self.tiles(block) + copying * staging.cache_penalty(scratch_bytes)
        cycles += window_bytes * block.groups / 16 + footprints.run_cycles(problem, block)
        again = math.prod(block) * self.size if problem.options.activation else 0
        # The next block is prefetched beside this one.
        fetched = 3 * reads * LINE_BYTES * footprints.is_cold(x, self.available)
        return Cost(cycles, int(scratch_bytes + shared + 4 * again + fetched))

    def run(self, block: Extent) -> int:
        """How many outputs of a row share their loads. Equal runs waste the least."""
        outputs = ceil_div(block.columns, self.spacing)
        return ceil_div(outputs, ceil_div(outputs, self.longest_run))

    def tiles(self, block: Extent) -> int:
        across = tile_count(block.columns, self.spacing, self.run(block))
        return block.images * block.rows * across * ceil_div(block.groups, self.width)

    def compile(self) -> int:
        packer(self.panels, self.available)
        staging.compile_transfers(self.problem, self.problem.sum_type)
        return windows(self.size, self.vectors, self.is_large)

    def axis(self, tables: Tables, number: int, stride: int) -> Axis:
        slide, (first, stop) = self.slides[number], self.ranges[number]
        offsets = tables.add(staging.source_indices(slide) * stride)
        cells = offsets + 8 * slide.stride * np.arange(slide.outputs)
        table = np.stack([first, stop, cells], -1)
        return Axis(tables.add(table), slide.taps, 8 * slide.dilation)

    def schedule(self) -> Schedule:
        problem, tables, block = self.problem, Tables(), self.blocking.block
        x, out, types, sum_type = problem.x, problem.out, problem.types, problem.sum_type
        staged, staged_bytes = self.scratch(block, x.shape[2:], not self.reads_x)
        sums, sums_bytes = self.scratch(block, block[3:], not self.sums_in_out)
        staged = x.strides if self.reads_x else staged
        scratch_bytes = staged_bytes + sums_bytes
        masks = np.pad(np.full(problem.columns.taps, -1), self.margin)
        details = Windows(
            Grid(self.whole, block),
            self.axis(tables, 0, staged.rows),
            self.axis(tables, 1, staged.columns),
            self.run(block),
            self.spacing,
            self.shift,
            tables.add(np.repeat(masks, VECTOR_BYTES // 8)) + self.margin * VECTOR_BYTES,
            x.shape,
            x.strides,
            0 if self.reads_x else staging.copier(x.dtype, types.precision, sum_type),
            staged,
            -1 if self.sums_in_out else staged_bytes,
            out.strides if self.sums_in_out else sums,
            finish(),
            staging.finishing(
                tables, out, None if self.sums_in_out else sums, types, problem.options, sum_type
            ),
            footprints.ahead(tables, problem, self.blocking, self.tiles(block), bool(sums_bytes)),
            scratch_bytes,
        )
        work = jobs.Work(
            self.compile(), details, tables, self.blocking, scratch_bytes + STREAMS_BYTES
        )
        prepare = packer(self.panels, self.available)
        return jobs.schedule(problem, f"{self.name}, in {sum_type}", work, self.panels, prepare)
