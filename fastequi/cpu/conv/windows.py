"""Plan large depthwise kernels that overhang their map, which tiles would sum mostly as padding."""

import math

import numpy as np

from ...kernels.cpu.conv.windows import RUNS, Windows, windows
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import VECTOR_BYTES
from ...kernels.ir.layout import Address
from ...kernels.rules import summation
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.geometry import Slide, ceil_div, round_up
from ...program.schedule import Declined
from ..costs import Counts
from ..engine import jobs, staging
from ..engine.blocking import tile_count
from ..engine.packing import Packing
from . import taps
from .arrangements import DepthwiseVectors
from .planner import Planner

_LARGEST_SIDE = 512  # with its padding; a larger map has little of that


class ClippedWindows(Planner):
    name = "direct sum across depthwise channels, clipping each window"

    def __init__(self, problem: Problem, available: int) -> None:
        rows, columns = problem.slides
        if not summation.is_broad(rows.taps, columns.taps) or problem.is_compensated:
            raise Declined("the partial sums are not the kernel's columns")
        if rows.fill or columns.fill:
            raise Declined("the fill is not zero")
        if problem.x.is_virtual:
            raise Declined("x must be staged")
        self.direct = DepthwiseVectors(problem, available)
        super().__init__(problem, available, problem.sum_type.itemsize)
        common = math.gcd(columns.stride, columns.dilation)
        self.spacing, self.shift = columns.dilation // common, columns.stride // common
        self.longest_run = RUNS[-1] if self.shift < columns.taps else 1
        self.margin = (self.longest_run - 1) * self.shift
        self.panels = self.direct.panels._replace(margin_bytes=self.margin * VECTOR_BYTES)
        self.grain = self.direct.grain
        if max(rows.padded, columns.padded) > _LARGEST_SIDE:
            self.unfit = "the map is too large"
        else:
            self.mean_taps = [taps.mean_taps(taps.skipping_bands(s, 1)) for s in problem.slides]

    def run(self, block: Extent) -> int:
        """How many outputs of a row share their loads. Equal runs waste the least."""
        outputs = ceil_div(block.columns, self.spacing)
        return ceil_div(outputs, ceil_div(outputs, self.longest_run))

    def planes(self, block: Extent) -> tuple[Axes, Axes, int, int]:
        """The strides of the staged input and of the sums, and where each ends in scratch."""
        staged, sums = (
            staging.pixel_list_strides(
                Axes(1, round_up(block.groups, self.lanes), *plane), self.size
            )
            for plane in (self.problem.x.shape[2:], block[3:])
        )
        return (
            staged,
            sums,
            block.images * staged.images,
            block.images * (staged.images + sums.images),
        )

    def reserved_bytes(self, block: Extent) -> int:
        return self.direct.scratch(block).staged_bytes

    def count(self, counts: Counts, block: Extent) -> int:
        problem, (staged, sums, _, end) = self.problem, self.planes(block)
        self.count_arrays(counts, block)
        self.count_staging(counts, Axes(*block[1:3], *problem.x.shape[2:]), staged)
        self.count_finishing(counts, Axes(*block[1:]), sums)
        outputs, (rows, columns), slide = self.run(block), self.mean_taps, problem.columns
        runs = block.images * ceil_div(block.groups, self.lanes) * block.rows
        runs *= tile_count(block.columns, self.spacing, outputs)
        reach = max(columns, min(columns + (outputs - 1) * self.shift, slide.size / slide.dilation))
        length = min(length for length in RUNS if length >= outputs)
        counts.multiply_adds += runs * reach * (rows + 2) * length  # two to mask and add a column
        counts.loads += runs * reach * (rows + 1) * (length + 2)
        counts.calls += runs
        counts.touch(2 * end, end)
        share = block.groups / problem.groups * rows * reach / problem.area
        counts.touch(self.panels.group_bytes * share, self.panels.group_bytes + end)
        return end

    def compile(self) -> None:
        self.direct.compile()
        windows()

    def clipped(self, tables: Tables, slide: Slide, stride: int) -> Address:
        """A `ClippedWindow` for each output along an axis."""
        starts = slide.stride * np.arange(slide.outputs)
        first, stop = np.zeros_like(starts), np.full_like(starts, slide.taps)
        if slide.mode == "constant":
            first = np.maximum(first, -((starts - slide.before) // slide.dilation))
            stop = np.minimum(stop, -((starts - slide.before - slide.size) // slide.dilation))
        offsets = tables.add(staging.source_indices(slide) * stride)
        return tables.add(np.stack([first, stop, offsets + 8 * starts], -1))

    def schedule(self) -> jobs.Schedule:
        problem, tables, block = self.problem, Tables(), self.blocking.block
        x, (rows, columns), types, dtype = (
            problem.x,
            problem.slides,
            problem.types,
            problem.sum_type,
        )
        staged, sums, sums_at, end = self.planes(block)
        masks = np.pad(np.full(columns.taps, -1), self.margin).repeat(VECTOR_BYTES // 8)
        fallback = self.direct.work(tables, self.blocking)
        details = Windows(
            grid=Grid(self.whole, block),
            rows=self.clipped(tables, rows, staged.rows),
            columns=self.clipped(tables, columns, staged.columns),
            tap_steps=Axes(0, 0, 8 * rows.dilation, 8 * columns.dilation),
            height=rows.taps,
            width=columns.taps,
            run=self.run(block),
            spacing=self.spacing,
            shift=self.shift,
            masks=tables.add(masks) + self.margin * VECTOR_BYTES,
            x_shape=x.shape,
            x=x.strides,
            convert=staging.copier(x.dtype, types.precision, dtype),
            staged=staged,
            sums_at=sums_at,
            sums=sums,
            finishing=staging.finishing(tables, problem, sums, dtype),
            direct=fallback.task,
            direct_details=tables.add(fallback.details),
        )
        work = jobs.Work(
            windows(), details, tables, self.blocking, max(end, fallback.scratch_bytes)
        )
        name, packing = f"{self.name}, in {dtype}", Packing(self.panels)
        return jobs.Schedule(name, work, self.panels, packing)
