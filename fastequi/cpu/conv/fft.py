"""Plan the FFT: exact in float64 for large float32 kernels, or plain under `exact=False`."""

import functools
import itertools
import math
from typing import NamedTuple

from ...kernels.cpu.conv import fourier, settle
from ...kernels.cpu.conv.fft import Kernels, Spectral, spectral, transform_kernels
from ...kernels.cpu.conv.fourier import POINT_BYTES
from ...kernels.cpu.engine import tiles
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import LINE_BYTES, VECTOR_BYTES
from ...kernels.ir.layout import Routine
from ...kernels.rules import summation
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.dtypes import FLOAT32, FLOAT64
from ...problem.geometry import Slide, ceil_div, round_up
from ...program.schedule import Declined
from ..costs import PRICES, Counts
from ..engine import jobs, staging, threads
from ..engine.blocking import Blocking, finish_time
from ..engine.packing import Packing, panels_of
from . import transforms
from .planner import Planner

_LEAST_AREA = 49
_MANY_OUTPUTS = 16
_SCRATCH_BYTES = 8 << 20  # exceeded only if a kernel's smallest tile needs more
_SPECTRA_BYTES = 64 << 20
_FAILURES = 4e-6  # the share of outputs on noise that fail the test, over the root of a tile's area
_SETTLING_WASTE = 4  # their windows are read in pieces that straddle cache lines


class _TileSide(NamedTuple):
    cells: int
    outputs: int  # in a block
    blocks: int


def tile_sides(slide: Slide, unit: int) -> list[_TileSide]:
    """The tile sides worth trying: the shortest for each number of blocks."""
    sides: dict[int, _TileSide] = {}
    for cells in (size for size in transforms.SIZES if size % unit == 0 and size >= slide.taps):
        blocks = ceil_div(slide.outputs, (cells - slide.taps) // slide.stride + 1)
        sides.setdefault(blocks, _TileSide(cells, ceil_div(slide.outputs, blocks), blocks))
    return [side for side in sides.values() if side.cells <= max(8 * slide.taps, 256)]


class Fourier(Planner):
    name = "FFT"

    def __init__(self, problem: Problem, available: int) -> None:
        rows, columns, self.exact = problem.rows, problem.columns, problem.options.exact
        is_large = summation.is_large(rows.taps, columns.taps)
        if self.exact and not (is_large and problem.types.precision == FLOAT32):
            raise Declined("it is exact only for large kernels in float32")
        if not _LEAST_AREA <= problem.area <= settle.LARGEST_AREA:
            raise Declined("the kernel is too small or too large")
        if problem.outputs >= _MANY_OUTPUTS and problem.area < 2 * _LEAST_AREA:
            raise Declined("the kernel is too small for so many output channels")
        if (rows.span, columns.span) != (rows.taps, columns.taps):
            raise Declined("the kernel is dilated")
        self.dtype = FLOAT64 if self.exact else problem.types.precision
        super().__init__(problem, available, self.dtype.itemsize)
        self.parts = 1 + problem.types.is_complex
        self.panels = panels_of(problem, 1)._replace(packed=self.dtype)
        self.kernel_count = problem.groups * problem.outputs if self.panels.weight_stride else 1
        self.name += " with a rounding test" * self.exact

        down, across = tile_sides(rows, 2 * self.lanes), tile_sides(columns, self.lanes)
        # For each block's side, the shortest tile that holds its input.
        self.cells = [{side.outputs: side.cells for side in sides} for sides in (down, across)]
        pairs = list(itertools.product(down, across))
        areas = [r.cells * c.cells for r, c in pairs if r.cells * c.cells >= 2 * problem.area]
        tile_bytes = self.size * (
            2 * problem.inputs + self.parts + (problem.inputs * problem.outputs > 1)
        )
        spectra_bytes = self.size * self.kernel_count * problem.inputs
        most = min(_SCRATCH_BYTES // tile_bytes, _SPECTRA_BYTES // spectra_bytes)
        most = max(most, min(min(areas, default=0), 4 * problem.area))
        splits = {round_up(ceil_div(problem.outputs, n), self.parts) for n in (1, 2, available)}
        self.blocks = [
            Extent(outputs, 1, 1, r.outputs, c.outputs)
            for r, c in pairs
            for outputs in splits
            if r.cells * c.cells <= most
        ]
        if not self.blocks:
            self.unfit = "its smallest tile needs too much memory"

    def tile(self, block: Extent) -> tuple[int, int]:
        return self.cells[0][block.rows], self.cells[1][block.columns]

    def count_transforms(self, counts: Counts, block: Extent, count: int, among: float) -> None:
        rows, columns = self.tile(block)
        points = count * rows * columns // (2 * self.lanes)
        counts.fft_points += points
        counts.calls += count * (rows // 2 + columns) / self.lanes
        for length in (rows // 2, columns):
            passes = len(transforms.radices(length))
            counts.butterflies += points * passes
            counts.touch(points * passes * POINT_BYTES, length * POINT_BYTES)
        counts.touch(4 * points * POINT_BYTES, among)  # each axis reads them, and writes them

    def count(self, counts: Counts, block: Extent) -> int:
        problem, inputs, size = self.problem, self.problem.inputs, self.size
        rows, columns = self.tile(block)
        spectrum_bytes = rows * columns * size
        kept = spectrum_bytes * (2 * inputs + 2)
        self.count_arrays(counts, block)
        self.count_transforms(counts, block, inputs + block.outputs, kept)
        products = inputs * block.outputs * spectrum_bytes / POINT_BYTES
        counts.multiply_adds += 4 * products
        counts.touch(products * POINT_BYTES, kept + self.kernel_count * inputs * spectrum_bytes)
        counts.touch(inputs * block.outputs * spectrum_bytes, kept)
        staged = Axes(1, inputs, rows, columns)
        self.count_staging(counts, staged, staging.planar_strides(staged, size))
        shape = Axes(1, 1, block.rows * block.outputs, block.columns)
        sums = Axes(0, 0, columns * size, problem.columns.stride * size)
        self.count_finishing(counts, shape, sums)
        if problem.columns.stride > 1 and problem.options.activation:  # one value at a time
            counts.exponentials += math.prod(shape)
        if self.exact:
            failures = math.prod(shape) * _FAILURES * math.sqrt(rows * columns)
            vectors = failures * problem.taps / self.lanes
            counts.multiply_adds += vectors
            counts.unaligned_loads += vectors
            counts.touch(_SETTLING_WASTE * vectors * VECTOR_BYTES, spectrum_bytes, vectors / 2)
        return kept

    def preparation(self, block: Extent | None = None) -> Counts:
        counts, block = Counts(), block or self.blocking.block
        count = self.kernel_count * self.problem.inputs
        self.count_transforms(counts, block, count, count * math.prod(self.tile(block)) * self.size)
        return counts

    @functools.cached_property
    def blocking(self) -> Blocking:
        """The best of all tiles, since halving a block says little about its tile."""

        def judge(block: Extent) -> tuple[float, Blocking]:
            cycles = self.cost(block).cycles + PRICES.tasks
            tasks = math.prod(map(ceil_div, self.whole, block))
            workers = threads.worthwhile(cycles * tasks, min(self.available, tasks))
            blocking = Blocking(block, tasks, workers, finish_time(cycles, tasks, workers))
            if self.problem.reuses_weights:
                return blocking.cycles, blocking
            preparers = min(self.available, self.kernel_count)
            return blocking.cycles + self.preparation(block).cycles / preparers, blocking

        return min(map(judge, self.blocks))[1]

    def compile(self) -> list[Routine]:
        size = self.size
        self.panels.compile()
        staging.compile_transfers(self.problem, self.dtype)
        return [
            spectral(size, self.exact),
            transform_kernels(size),
            fourier.transform_columns(size),
            fourier.transform(size, False),
            fourier.transform(size, True),
            settle.settle(size),
            tiles.column_tile_for(size, False, self.problem.rows.taps),
        ]

    def error_factor(self, points: tuple[int, int]) -> float:
        """Times the norms of a tile and of a kernel, this bounds the distance to the direct sum."""
        problem = self.problem
        by_fft = 3 * sum(map(transforms.rounding_units, points)) + problem.inputs + 8
        by_sum = problem.rows.taps + problem.columns.taps * problem.inputs
        return 1.01 * (by_fft + by_sum) * 2.0**-53

    def schedule(self) -> jobs.Schedule:
        problem, tables, size, dtype = self.problem, Tables(), self.size, self.dtype
        block, slides = self.blocking.block, problem.slides
        rows, columns = self.tile(block)
        task, prepare, of_columns, _, _, settler, column_tile = self.compile()
        points = rows // 2, columns
        tile = transforms.tile(tables, points, dtype)
        kernels = Kernels(
            tile=tables.add(tile),
            transform_columns=of_columns,
            inputs=problem.inputs,
            height=problem.rows.taps,
            width=problem.columns.taps,
            start=round_up(problem.groups * self.panels.group_bytes, LINE_BYTES),
            spectrum_bytes=points[0] // self.lanes * tile.strip_bytes,
            shared=not self.panels.weight_stride,
        )

        lines = (
            staging.dense_line(slides[0], block.rows),
            staging.dense_line(slides[1], block.columns),
        )
        height, width = (
            line.cells - slide.taps + 1 for line, slide in zip(lines, slides, strict=True)
        )
        staged = staging.planar_strides(
            Axes(1, problem.inputs, lines[0].cells, lines[1].cells), size, LINE_BYTES
        )
        sums = staging.planar_strides(
            Axes(1, self.parts, height, width + 2 * self.lanes), size, LINE_BYTES
        )
        spectra_at = round_up(
            staged.images + tiles.COLUMN_ROWS * staged.rows + VECTOR_BYTES, LINE_BYTES
        )
        in_place = problem.inputs == block.outputs == 1
        product_at = spectra_at + (0 if in_place else problem.inputs * kernels.spectrum_bytes)
        work_bytes = settle.work_bytes(height, width, problem.columns.taps, size)
        strip_at = (
            product_at + round_up(max(kernels.spectrum_bytes, work_bytes), LINE_BYTES) + LINE_BYTES
        )
        sums_at = strip_at + round_up(points[0] * POINT_BYTES, LINE_BYTES) + LINE_BYTES
        kept = sums._replace(rows=sums.rows * slides[0].stride, columns=size * slides[1].stride)
        details = Spectral(
            grid=Grid(self.whole, block),
            kernels=kernels,
            row_stride=problem.rows.stride,
            column_stride=problem.columns.stride,
            staging=staging.staging(tables, problem.x, slides, lines, staged, problem.types, dtype),
            staged=staged,
            spectra_at=spectra_at,
            product_at=product_at,
            strip_at=strip_at,
            sums_at=sums_at,
            sums=sums,
            factors=staging.constants(
                tables, [1 / math.prod(points), self.error_factor(points)], dtype, dtype
            ),
            settle=settler,
            tile=column_tile,
            one_tap=tables.add(tiles.Tap(0, 0)),
            parts=self.parts,
            finishing=staging.finishing(tables, problem, kept, dtype),
        )
        spare_bytes = LINE_BYTES + self.kernel_count * (
            LINE_BYTES + problem.inputs * kernels.spectrum_bytes
        )
        transforming = jobs.Work(
            prepare,
            kernels,
            tables,
            jobs.spread(self.kernel_count, self.preparation().cycles, self.available),
            points[0] * POINT_BYTES,
        )
        return jobs.Schedule(
            f"{self.name} on {rows}x{columns} tiles, in {dtype}",
            jobs.Work(task, details, tables, self.blocking, sums_at + sums.images),
            (self.panels, points),
            Packing(self.panels, spare_bytes, transforming),
        )
