"""Plan the FFT: exact in float64 for large float32 kernels, or plain under `exact=False`."""

import itertools
import math
from typing import NamedTuple

from ...kernels.cpu.conv import fourier, settle
from ...kernels.cpu.conv.fft import Kernels, Spectral, spectral, transform_kernels
from ...kernels.cpu.conv.fourier import POINT_BYTES
from ...kernels.cpu.engine import target, tiles
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.finish import finish
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import stage
from ...kernels.cpu.engine.target import L1_BYTES, L2_BYTES, LINE_BYTES, VECTOR_BYTES
from ...kernels.rules import summation
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.dtypes import FLOAT32, FLOAT64
from ...problem.geometry import Slide, ceil_div, round_up
from ...program.schedule import Declined, Schedule
from ..engine import jobs, staging, threads
from ..engine.blocking import Blocking, finish_time
from ..engine.packing import packer, panels_of, preparer
from . import transforms

_LEAST_AREA = 49
_MANY_OUTPUTS = 16
_SCRATCH_BYTES = 8 << 20  # exceeded only if a kernel's smallest tile needs more
_SPECTRA_BYTES = 64 << 20


class _Side(NamedTuple):
    cells: int
    outputs: int  # in a block
    blocks: int


def tile_sides(slide: Slide, unit: int) -> list[_Side]:
    """The tile sides worth trying: the shortest for each number of blocks."""
    sides: dict[int, _Side] = {}
    for cells in (size for size in transforms.SIZES if size % unit == 0 and size >= slide.taps):
        blocks = ceil_div(slide.outputs, (cells - slide.taps) // slide.stride + 1)
        sides.setdefault(blocks, _Side(cells, ceil_div(slide.outputs, blocks), blocks))
    return [side for side in sides.values() if side.cells <= max(8 * slide.taps, 256)]


class _Choice(NamedTuple):
    blocking: Blocking
    rows: _Side
    columns: _Side


class Fourier:
    def __init__(self, problem: Problem, available: int) -> None:
        rows, columns, self.exact = problem.rows, problem.columns, problem.options.exact
        is_large = summation.is_large(rows.taps, columns.taps)
        if self.exact and not (is_large and problem.types.precision == FLOAT32):
            raise Declined("rounds by position")
        if not _LEAST_AREA <= problem.area <= settle.LARGEST_AREA:
            raise Declined("the kernel is too small or too large")
        if problem.outputs >= _MANY_OUTPUTS and problem.area < 2 * _LEAST_AREA:
            raise Declined("Winograd's algorithm is faster")
        if (rows.span, columns.span) != (rows.taps, columns.taps):
            raise Declined("dilated")
        self.problem, self.available = problem, available
        self.dtype = FLOAT64 if self.exact else problem.types.precision
        self.size = self.dtype.itemsize
        self.lanes, self.parts = target.lanes(self.size), 1 + problem.types.is_complex
        self.panels = panels_of(problem, 1)._replace(packed=self.dtype)
        self.kernel_count = problem.groups * problem.outputs if self.panels.weight_stride else 1
        self.name = "FFT with a rounding test" if self.exact else "FFT"
        self.whole = Extent(
            problem.outputs, problem.out.shape.images, problem.groups, *problem.out.shape[2:]
        )

        pairs = list(
            itertools.product(tile_sides(rows, 2 * self.lanes), tile_sides(columns, self.lanes))
        )
        areas = [r.cells * c.cells for r, c in pairs if r.cells * c.cells >= 2 * problem.area]
        tile_bytes = self.size * (
            2 * problem.inputs + self.parts + (problem.inputs * problem.outputs > 1)
        )
        spectra_bytes = self.size * self.kernel_count * problem.inputs
        most = min(_SCRATCH_BYTES // tile_bytes, _SPECTRA_BYTES // spectra_bytes)
        most = max(most, min(min(areas, default=0), 4 * problem.area))
        splits = {round_up(ceil_div(problem.outputs, n), self.parts) for n in (1, 2, available)}
        choices = [
            self.judge(r, c, outputs)
            for r, c in pairs
            for outputs in splits
            if r.cells * c.cells <= most
        ]
        self.choice = min(choices, key=lambda choice: choice.blocking.cycles, default=None)
        self.cycles = self.choice.blocking.cycles if self.choice else math.inf

    def judge(self, rows: _Side, columns: _Side, outputs: int) -> _Choice:
        problem, inputs = self.problem, self.problem.inputs
        points = rows.cells * columns.cells // (2 * self.lanes)
        lengths = rows.cells // 2, columns.cells
        passes = sum(
            len(transforms.radices(n)) * (4 if n * POINT_BYTES <= L1_BYTES else 6) for n in lengths
        )
        spill = math.log(max(1, points * POINT_BYTES * (2 * inputs + 2) / L2_BYTES), 8)
        one_way = points * (passes + 14 + 14 * spill) + 200
        streamed = points * POINT_BYTES * self.kernel_count * inputs > 8 * L2_BYTES
        cycles = (inputs + outputs) * one_way + inputs * outputs * points * (24 if streamed else 5)
        pixels = outputs * rows.outputs * columns.outputs
        if problem.columns.stride > 1:  # its sums are then finished one at a time
            cycles += pixels * (20 if problem.options.activation else 2)
        if problem.out.is_interleaved:
            cycles += 2 * pixels
        if self.exact:  # the share of pixels summed again on noise, times what one costs
            cycles += pixels * 4e-6 * math.sqrt(rows.cells * columns.cells) * problem.taps / 2
        block = Extent(outputs, 1, 1, rows.outputs, columns.outputs)
        tasks = math.prod(map(ceil_div, self.whole, block))
        workers = threads.worthwhile(cycles * tasks, min(self.available, tasks))
        cycles = finish_time(cycles, tasks, workers)
        if not problem.reuses_weights:
            cycles += one_way * inputs * ceil_div(self.kernel_count, self.available)
        return _Choice(Blocking(block, tasks, workers, cycles), rows, columns)

    def compile(self) -> list[int]:
        size = self.size
        packer(self.panels, self.available)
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

    def schedule(self) -> Schedule:
        assert self.choice is not None
        problem, tables, size, dtype = self.problem, Tables(), self.size, self.dtype
        (blocking, rows, columns), slides = self.choice, problem.slides
        task, prepare, of_columns, _, _, settler, column_tile = self.compile()
        points = rows.cells // 2, columns.cells
        tile = transforms.tile(tables, points, dtype)
        kernels = Kernels(
            tables.add(tile),
            of_columns,
            problem.inputs,
            problem.rows.taps,
            problem.columns.taps,
            round_up(problem.groups * self.panels.group_bytes, LINE_BYTES),
            points[0] // self.lanes * tile.strip_bytes,
            not self.panels.weight_stride,
        )

        lines = (
            staging.dense_line(slides[0], rows.outputs),
            staging.dense_line(slides[1], columns.outputs),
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
        in_place = problem.inputs == blocking.block.outputs == 1
        product_at = spectra_at + (0 if in_place else problem.inputs * kernels.spectrum_bytes)
        # Settling comes after the product's last use, and takes its place.
        work_bytes = settle.work_bytes(height, width, problem.columns.taps, size)
        strip_at = (
            product_at + round_up(max(kernels.spectrum_bytes, work_bytes), LINE_BYTES) + LINE_BYTES
        )
        sums_at = strip_at + round_up(points[0] * POINT_BYTES, LINE_BYTES) + LINE_BYTES
        kept = sums._replace(rows=sums.rows * slides[0].stride, columns=size * slides[1].stride)
        details = Spectral(
            Grid(self.whole, blocking.block),
            kernels,
            *problem.options.stride,
            stage(),
            staging.staging(tables, problem.x, slides, lines, staged, problem.types, dtype),
            staged,
            spectra_at,
            product_at,
            strip_at,
            sums_at,
            product_at,
            sums,
            staging.constants(
                tables, [1 / math.prod(points), self.error_factor(points)], dtype, dtype
            ),
            settler,
            column_tile,
            tables.add(tiles.Tap(0, 0)),
            self.parts,
            finish(),
            staging.finishing(tables, problem.out, kept, problem.types, problem.options, dtype),
        )
        spare_bytes = LINE_BYTES + self.kernel_count * (
            LINE_BYTES + problem.inputs * kernels.spectrum_bytes
        )
        transforming = jobs.Work(
            prepare,
            kernels,
            tables,
            jobs.spread(self.kernel_count, spare_bytes / 4, self.available),
            points[0] * POINT_BYTES,
        )
        return jobs.schedule(
            problem,
            f"{self.name} on {rows.cells}x{columns.cells} tiles, in {dtype}",
            jobs.Work(task, details, tables, blocking, sums_at + sums.images),
            (self.panels, points),
            preparer(self.panels, self.available, spare_bytes, transforming),
        )
