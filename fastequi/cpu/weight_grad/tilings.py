"""The arrangements of a weight gradient's sums. They differ in what a vector's lanes hold."""

import math
from typing import Any

import numpy as np

from ...kernels.cpu.engine import target, tiles
from ...kernels.cpu.engine.blocks import Extent
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L1_BYTES, L2_BYTES, VECTOR_BYTES
from ...kernels.cpu.weight_grad.dot_tile import MOST_TAPS, Steps, Walk, dot_tile
from ...kernels.cpu.weight_grad.splits import Shift
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import ceil_div, round_up
from ...problem.gradients import real_shape
from ..engine import staging
from .splits import Splits, SplitSums, evenly

_MOST_SPLITS = 64


def _tile_vectors(channels: int, lanes: int) -> int:
    return evenly(ceil_div(channels, lanes), target.REGISTERS // 8)


class _OuterTiles(SplitSums):
    """A vector's lanes are channels of one factor, and the other's values are broadcast."""

    chunk_pixels, split_pixels, budget, pixel_bytes = 512, 1024, L2_BYTES, tiles.TAP_BYTES
    width: int

    def fields(self, tables: Tables, offsets: Any, pitch: int) -> dict[str, int]:
        """For sites at these offsets, whose sums lie `pitch` bytes apart."""
        sites = np.zeros((len(offsets), len(tiles.Site._fields)), int)
        for field, values in (("x", offsets), ("out", np.arange(len(offsets)) * pitch)):
            sites[:, tiles.Site._fields.index(field)] = values
        tile = tiles.outer_tile(self.size, True, self.width // self.lanes)
        return {"tile": tile, "width": self.width, "taps": tables.add(sites)}


class _OutputTiles(_OuterTiles):
    """A vector's lanes are output channels."""

    def arrange(self) -> None:
        self.width = self.output_grain = _tile_vectors(self.outputs, self.lanes) * self.lanes
        self.x_interleaved = self.problem.x.is_interleaved
        self.input_grain = 4 if self.x_interleaved else 2  # part of a pixel is slow to stage
        # Under a large stride, a chunk of a few inputs should still fit the cache.
        staged = math.prod(self.problem.options.stride) * min(self.shape.channels, self.lanes)
        self.chunk_pixels = min(self.chunk_pixels, max(64, L2_BYTES // (2 * staged * self.size)))

    def reads_leftovers(self) -> bool:
        return self.outputs % self.width > 0

    def sums(self, block: Extent) -> tuple[Axes, int]:
        tap = staging.spread_out(block.groups * block.outputs * self.size)
        strides = Axes(self.size, self.problem.area * tap, self.shape.columns * tap, tap)
        return strides, block.rows * strides.channels

    def tile(
        self, tables: Tables, block: Extent, x: Axes, grad: Axes, cells: Any
    ) -> dict[str, int]:
        return self.fields(tables, cells.ravel(), self.sums(block)[0].columns) | {
            "shifts": tables.add(Shift(0, 0)),
            "taps_per_channel": self.problem.area,
        }


class _InputTiles(_OuterTiles):
    """A vector's lanes are input channels."""

    def arrange(self) -> None:
        self.width = self.input_grain = _tile_vectors(self.shape.channels, self.lanes) * self.lanes
        self.grad_interleaved = self.problem.out.is_interleaved
        self.output_grain = 24  # several tiles must share the staging of a block's input
        self.chunk_pixels //= math.prod(self.problem.options.stride)

    def reads_leftovers(self) -> bool:
        return self.shape.channels % self.width > 0

    def sums(self, block: Extent) -> tuple[Axes, int]:
        tap = round_up(block.rows * self.size, VECTOR_BYTES)
        output = staging.spread_out(self.problem.area * tap)
        strides = Axes(output, self.size, self.shape.columns * tap, tap)
        return strides, block.groups * block.outputs * output

    def tile(
        self, tables: Tables, block: Extent, x: Axes, grad: Axes, cells: Any
    ) -> dict[str, int]:
        sums = self.sums(block)[0]
        shifts = [Shift(cell, tap * sums.columns) for tap, cell in enumerate(cells[0].flat)]
        return self.fields(tables, np.arange(block.outputs) * grad.channels, sums.images) | {
            "across_inputs": True,
            "shifts": tables.add(shifts),
            "shift_count": len(shifts),
            "taps_per_channel": 1,
        }


class _DotTiles(SplitSums):
    """A vector's lanes are pixels, or the channels of a depthwise layer that has them last."""

    split_pixels = 8192

    def arrange(self) -> None:
        problem, rows = self.problem, self.problem.rows
        is_depthwise = self.outputs == self.shape.channels == 1
        interleaved = is_depthwise and problem.x.is_interleaved and 2 * problem.groups >= self.lanes
        self.x_interleaved = self.grad_interleaved = interleaved
        self.across_pixels = not interleaved
        self.group_grain = self.lanes if interleaved else 1
        if interleaved:
            self.chunk_pixels, self.budget = 512, L2_BYTES
        elif problem.x.is_interleaved and 4 * self.shape.channels <= self.lanes:
            # A block of fewer groups would use a part of each cache line that it turns.
            self.group_grain = self.lanes // self.shape.channels
            self.chunk_pixels, self.budget = 2048, L2_BYTES
        elif is_depthwise:
            self.chunk_pixels, self.budget = 8192, L1_BYTES
        else:
            self.chunk_pixels, self.budget = 2048, L2_BYTES // 2
        grad = problem.out
        along = grad.strides.channels if interleaved else grad.strides.columns
        self.reads_grad_in_place = grad.dtype == problem.types.precision and along == self.size
        if rows.stride == rows.dilation == 1:
            self.depth = evenly(rows.taps, MOST_TAPS)
        self.height = round_up(rows.taps, self.depth)
        self.taps_per_input = self.height // self.depth * problem.columns.taps
        widest = min(MOST_TAPS // self.depth, target.MOST_SITES)
        self.width = evenly(self.shape.channels * self.taps_per_input, widest)

    def reads_leftovers(self) -> bool:
        return self.height > self.problem.rows.taps

    def sum_count(self, block: Extent) -> int:
        """The sums that tiles make for one output channel, some of them unwanted."""
        return round_up(block.rows * self.taps_per_input, self.width) * self.depth

    def sums(self, block: Extent) -> tuple[Axes, int]:
        count, channels = self.sum_count(block), block.groups * block.outputs
        if self.x_interleaved:
            channel, tap = self.size, staging.spread_out(round_up(channels, self.lanes) * self.size)
            size = count * tap
        else:
            channel, tap = count * self.size, self.size
            size = round_up(channels * count, self.lanes) * VECTOR_BYTES
        column = self.height * tap
        return Axes(channel, self.shape.columns * column, tap, column), size

    def tile(
        self, tables: Tables, block: Extent, x: Axes, grad: Axes, cells: Any
    ) -> dict[str, int]:
        sums, lanes = self.sums(block)[0], 1 if self.x_interleaved else self.lanes
        walk = Walk(
            self.x_interleaved,
            Steps(block.rows * x.channels, block.outputs * grad.channels),
            grad.channels,
            Steps(x.images, grad.images),
            Steps(x.rows, grad.rows),
            Steps(x.columns, grad.columns),
            block.outputs * sums.images * lanes,
            sums.images * lanes,
            sums.rows * lanes,
        )
        tops = cells[:, :: self.depth].transpose(0, 2, 1).ravel()
        return {
            "tile": dot_tile(self.size, self.depth, self.width),
            "walk": tables.add(walk),
            "taps": tables.add(np.pad(tops, (0, self.width), "edge")),
            "taps_per_channel": self.taps_per_input,
            "vector_sums": 0 if self.x_interleaved else self.sum_count(block),
        }


def _pixel_cycles(problem: Problem) -> dict[type[SplitSums], float]:
    """The time that each arrangement takes for one pixel of one group."""
    lanes, shape = target.lanes(problem.types.precision.itemsize), real_shape(problem)
    inputs, outputs = shape.channels, shape.images // problem.groups
    spread = math.prod(problem.options.stride)

    def across(channels: int) -> float:
        """For one broadcast value. A narrow tile waits for its loads."""
        vectors = _tile_vectors(channels, lanes)
        return round_up(ceil_div(channels, lanes), vectors) / 2 * {1: 1.5, 2: 1.05}.get(vectors, 1)

    x_turn, grad_turn = (4 * n / lanes for n in (inputs * spread, outputs))
    x_last, grad_last = problem.x.is_interleaved, problem.out.is_interleaved
    cycles: dict[type[SplitSums], float] = {}
    if outputs > 1:
        sweeps = problem.area * inputs * across(outputs) + 2
        cycles[_OutputTiles] = sweeps + grad_turn * (not grad_last)
    if 2 * outputs <= lanes or outputs == 1:
        staging_x = x_turn * x_last
        if problem.columns.stride > 1:  # its phases are picked apart, again for each block
            is_scalar = x_last or problem.columns.stride > 4
            staging_x = (1.5 * inputs * spread if is_scalar else x_turn) * ceil_div(outputs, 2)
        dots = 0.9 * problem.area * inputs * outputs / lanes
        cycles[_DotTiles] = dots + staging_x + grad_turn * grad_last
    if 2 * inputs > lanes and inputs > 1 and spread <= 9:
        sweeps = 1.15 * problem.area * max(outputs, 3) * across(inputs)
        cycles[_InputTiles] = sweeps + x_turn * (not x_last)
    return cycles


def direct_sums(problem: Problem, available: int, most_splits: int = _MOST_SPLITS) -> Splits:
    """`problem.out` stands for the output's gradient."""
    cycles = _pixel_cycles(problem)
    return min(cycles, key=cycles.__getitem__)(problem, most_splits).schedule(available)
