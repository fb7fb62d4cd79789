"""Plan the FFT: exact for large kernels, or plain under `exact=False`."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import Run
from ...kernels.cpu.engine.target import LINE_BYTES, VECTOR_BYTES
from ...kernels.cpu.fft import levels, scatter, settle, survey, windows
from ...kernels.cpu.fft.block import Geometry, Pending
from ...kernels.cpu.fft.convolution import spectral
from ...kernels.cpu.fft.fourier import POINT_BYTES
from ...kernels.cpu.fft.job import (
    NOTES_BYTES,
    Errors,
    Interleaving,
    Methods,
    Prices,
    Scratch,
    Spectral,
)
from ...kernels.cpu.fft.weights import FACTS_BYTES, Kernels, transform_kernels
from ...kernels.ir.layout import size_of
from ...kernels.rules.axes import Axes
from ...kernels.rules.local import filter_of
from ...problem.convolution import Problem
from ...problem.dtypes import FLOAT64
from ...problem.geometry import ceil_div, round_up
from ...program.schedule import Declined
from ..costs import PRICES, Counts
from ..engine import jobs, staging, threads
from ..engine.blocking import Blocking, finish_time
from ..engine.packing import Packing, panels_of
from ..fft import precision, tiling, transforms
from ..fft.transforms import Points
from .arrangements import COMPENSATED_STEPS
from .planner import Planner

_LEAST_AREA = 49
_MANY_OUTPUTS = 16
# These two are exceeded only if a tile of four kernels needs more.
_SCRATCH_BYTES = 12 << 20
_SPECTRA_BYTES = 64 << 20
_MOST_KERNELS_IN_A_TILE = 64
_ALWAYS_TRIED = 1 << 16  # cells in a tile
_FLOAT64_LEVELS = 3  # which leave few outputs of noise pending
_NEAR_ZERO = 10  # the mean of 1 / |y| over noise of RMS 1, down to where every output fails
_CELLS_PER_SCATTERED_INPUT = 4  # at least, so that their list stays short


class _Depth(NamedTuple):
    """How many levels a tile may take."""

    slicing: precision.Slicing
    has_magnitudes: bool

    @property
    def spectra(self) -> int:
        return self.slicing.levels + self.has_magnitudes


def _bits(value: float) -> int:
    return int(np.float64(value).view(np.int64))


class Fourier(Planner):
    name = "FFT"

    def __init__(self, problem: Problem, available: int) -> None:
        rows, columns, self.exact = problem.rows, problem.columns, problem.options.exact
        is_double = problem.types.precision == FLOAT64
        if self.exact and not (
            problem.is_compensated if is_double else problem.sum_type == FLOAT64
        ):
            raise Declined("it is exact only for large kernels")
        if problem.area < _LEAST_AREA:
            raise Declined("the kernel is too small")
        if problem.outputs >= _MANY_OUTPUTS and problem.area < 2 * _LEAST_AREA:
            raise Declined("the kernel is too small for so many output channels")
        self.dtype = FLOAT64 if self.exact else problem.types.precision
        super().__init__(problem, available, self.dtype.itemsize)
        self.parts = 1 + problem.types.is_complex
        self.panels = panels_of(problem, 1)._replace(packed=self.dtype, margin_bytes=VECTOR_BYTES)
        self.kernel_count = problem.groups * problem.outputs if self.panels.weight_stride else 1
        self.name += " with a rounding test" * self.exact
        self.usual_levels = _FLOAT64_LEVELS if self.exact and is_double else 1

        self.axes = down, across = tuple(map(tiling.axis_of, problem.slides))
        self.whole = self.whole._replace(rows=down.outputs, columns=across.outputs)
        self.phases = [
            min(axis.spacing, s.outputs) for axis, s in zip(self.axes, problem.slides, strict=True)
        ]
        self.filter = filter_of(problem.inputs, rows.taps, columns.taps, problem.is_compensated)
        self.turn = -1 if columns.taps == 1 else 1  # see `Geometry`
        if self.turn < 0:
            self.filter = self.filter._replace(rows=1, columns=rows.taps, partial_columns=rows.taps)

    @functools.cached_property
    def tiles(self) -> dict[Extent, Points]:
        """The blocks worth trying, each with the smallest tile that holds its input."""
        problem, (down, across) = self.problem, self.axes[:: self.turn]
        spectra = self.usual_levels + self.exact
        arrays = (
            (spectra + 1) * problem.inputs + spectra * (problem.inputs * problem.outputs > 1) + 3
        )
        most = min(
            _SCRATCH_BYTES // (arrays * self.size),
            _SPECTRA_BYTES // (spectra * self.kernel_count * problem.inputs * self.size),
            max(_MOST_KERNELS_IN_A_TILE * problem.area, _ALWAYS_TRIED),
        )
        # A turned block spans several columns of x, which share their cache lines.
        least_rows = min(down.outputs, self.lanes) if self.turn < 0 else 1
        least = down.cells(least_rows) * across.taps
        most = min(max(most, 4 * least), down.cells(down.outputs) * across.cells(across.outputs))
        splits = {
            round_up(ceil_div(problem.outputs, n), self.parts) for n in (1, 2, self.available)
        }
        found: dict[Extent, Points] = {}
        for points in tiling.tiles(max(min(3 * least // 2, most), most // 16), most, self.lanes):
            sides = max(
                tiling.blocks(down, across, 2 * math.prod(points), least_rows), key=math.prod
            )
            for outputs in splits:
                found.setdefault(Extent(outputs, 1, 1, *sides[:: self.turn]), points)
        return found

    def tasks(self, block: Extent) -> int:
        return math.prod(map(ceil_div, self.whole, block)) * math.prod(self.phases)

    def staged(self, block: Extent) -> tuple[Axes, Axes]:
        """The shape of a block's input, and its strides in scratch."""
        rows, columns = (axis.cells(side) for axis, side in zip(self.axes, block[3:], strict=True))
        pitch, cells = (rows, columns)[:: self.turn][1], 2 * math.prod(self.tiles[block])
        steps = (pitch * self.size, self.size)[:: self.turn]
        return Axes(1, self.problem.inputs, rows, columns), Axes(0, cells * self.size, *steps)

    def sums(self, block: Extent) -> Axes:
        """Their strides. A strided block is the unit-stride one, subsampled on its way out."""
        _, channels, rows, columns = self.staged(block)[1]
        down, across = self.axes
        return Axes(0, channels + LINE_BYTES, rows * down.stride, columns * across.stride)

    def depth(self, block: Extent) -> _Depth:
        problem, points = self.problem, self.tiles[block]
        error, cells = precision.transform_error(points, problem.inputs), 2 * math.prod(points)
        slicing = precision.slicing(
            error, problem.inputs * cells, problem.taps, problem.is_compensated
        )
        if problem.is_compensated:
            return _Depth(slicing, False)
        # A float64 sum rarely needs a second level, so many kernels are not worth preparing for it.
        kernels = self.kernel_count * problem.inputs
        is_cheap = problem.reuses_weights or kernels == 1 or self.tasks(block) >= 8 * kernels
        fits = kernels == 1 or 3 * kernels * cells * self.size <= _SPECTRA_BYTES // 4
        is_deep = self.exact and is_cheap and fits
        return _Depth(slicing if is_deep else slicing._replace(levels=1), is_deep)

    def count_transforms(self, counts: Counts, block: Extent, count: float, among: float) -> None:
        rows, columns = self.tiles[block]
        points = count * rows * columns / self.lanes
        counts.fft_points += points
        counts.calls += count * (rows + columns) / self.lanes
        for length, strips in (rows, 1), (columns, 2):
            passes = len(transforms.radices(length))
            counts.butterflies += points * passes
            counts.touch(points * passes * POINT_BYTES, strips * length * POINT_BYTES)
        counts.touch(4 * points * POINT_BYTES, among)  # each axis reads them, and writes them

    def count_levels(self, counts: Counts, block: Extent, levels: int) -> int:
        """Count the estimates of a block's outputs, and return the bytes that they pass over."""
        inputs, cells = self.problem.inputs, 2 * math.prod(self.tiles[block])
        spectra_bytes = levels * cells * self.size
        kept = spectra_bytes * (2 * inputs + 1) + 2 * cells * self.size
        self.count_transforms(counts, block, levels * (inputs + block.outputs), kept)
        products = inputs * block.outputs * spectra_bytes / POINT_BYTES
        counts.multiply_adds += 2 * (levels + 1) * products
        counts.touch(products * POINT_BYTES, kept + self.kernel_count * inputs * spectra_bytes)
        counts.touch(products * POINT_BYTES, kept)
        return kept

    def prices(self, block: Extent) -> Prices:
        level, shape, cells = Counts(), self.filter, 2 * math.prod(self.tiles[block])
        self.count_levels(level, block, 1)
        vectors = shape.rows * ceil_div(shape.columns, self.lanes)
        step = Counts(multiply_adds=3, unaligned_loads=2, l2_lines=2).cycles
        steps = COMPENSATED_STEPS if shape.is_compensated else 1
        return Prices(
            level=round(level.cycles / block.outputs),
            flagging=round(Counts(copied_vectors=3 * cells / self.lanes).cycles),
            refined_output=round(PRICES.calls + step * vectors * shape.channels),
            ordered_vector=round(
                self.problem.taps * Counts(multiply_adds=steps, unaligned_loads=2).cycles
            ),
            scattered_input=round(PRICES.calls + 3 * step * vectors),
        )

    def failures(self, block: Extent) -> float:
        """The share of the outputs of noise that fail the rounding test."""
        problem, points = self.problem, self.tiles[block]
        error = precision.transform_error(points, problem.inputs)
        if self.usual_levels > 1:
            slicing = self.depth(block).slicing
            error = slicing.ratio ** (self.usual_levels - 1) / (
                slicing.x_norm * slicing.weight_norm
            )
        error = (error + precision.order_error(self.filter)) * math.sqrt(
            2 * math.prod(points) * problem.inputs
        )
        return float(_NEAR_ZERO * error / np.finfo(problem.types.precision).epsneg)

    def count(self, counts: Counts, block: Extent) -> int:
        problem = self.problem
        self.count_arrays(counts, block)
        self.count_staging(counts, *self.staged(block))
        kept = self.count_levels(counts, block, self.usual_levels)
        shape, sums = Axes(1, 1, block.rows * block.outputs, block.columns), self.sums(block)
        self.count_finishing(counts, shape, sums)
        if sums.columns > self.size and problem.options.activation:  # one value at a time
            counts.exponentials += math.prod(shape)
        if self.exact:
            prices, vectors = self.prices(block), 2 * math.prod(self.tiles[block]) / self.lanes
            counts.copied_vectors += vectors * (problem.inputs + 2 * block.outputs)
            settling = self.failures(block) * math.prod(shape) * prices.refined_output
            counts.multiply_adds += (
                min(settling, 2 * block.outputs * prices.level) / PRICES.multiply_adds
            )
        return kept

    def preparation(self, block: Extent | None = None) -> Counts:
        counts, block = Counts(), block or self.blocking.block
        count = self.kernel_count * self.problem.inputs * self.depth(block).spectra
        self.count_transforms(counts, block, count, count * self.staged(block)[1].channels)
        return counts

    @functools.cached_property
    def blocking(self) -> Blocking:
        """The best of all tiles, since halving a block says little about its tile."""

        def judge(block: Extent) -> tuple[float, Blocking]:
            cycles, tasks = self.cost(block).cycles + PRICES.tasks, self.tasks(block)
            workers = threads.worthwhile(cycles * tasks, min(self.available, tasks))
            blocking = Blocking(block, tasks, workers, finish_time(cycles, tasks, workers))
            if self.problem.reuses_weights:
                return blocking.cycles, blocking
            preparers = min(self.available, self.kernel_count)
            return blocking.cycles + self.preparation(block).cycles / preparers, blocking

        return min(map(judge, self.tiles))[1]

    def compile(self) -> Methods:
        size, exact, is_compensated = self.size, self.exact, self.problem.is_compensated
        self.panels.compile()
        staging.compile_transfers(self.problem, self.dtype)
        spectral(size, exact, is_compensated), transform_kernels(size, exact)
        survey.survey(size, exact), levels.transform_tails(size), transforms.routines(size)
        methods = Methods(
            multiply=levels.multiply(size),
            add_levels=levels.add_levels(size),
            flag_windows=windows.flag_windows(size),
            mark_windows=windows.mark_windows(size, exact),
            repeat_windows=windows.repeat_windows(size),
            sum_in_order=settle.sum_in_order(size),
        )
        if not exact:
            return methods
        result_size = self.problem.types.precision.itemsize
        return methods._replace(
            test_rounding=settle.test_rounding(result_size),
            settle_flat=windows.settle_flat(size),
            refine=settle.refine(result_size),
            scatter=scatter.scatter(is_compensated),
        )

    def geometry(self, tables: Tables, block: Extent) -> Geometry:
        (rows, pitch), cells = (
            self.staged(block)[0][2:][:: self.turn],
            2 * math.prod(self.tiles[block]),
        )
        (down, across), (height, width) = self.axes[:: self.turn], block[3:][:: self.turn]
        wanted, row_step = np.zeros(cells, np.int8), pitch * (down.stride if height > 1 else 1)
        column_step = across.stride if width > 1 else 1
        outputs = np.add.outer(np.arange(height) * row_step, np.arange(width) * column_step)
        wanted[outputs] = 1
        return Geometry(
            filter=self.filter,
            rows=rows,
            pitch=pitch,
            cells=cells,
            end=int(outputs[-1, -1]) + 1,
            row_step=row_step,
            column_step=column_step,
            wanted=tables.add(wanted.view(np.int64)),
        )

    def scratch(self, block: Extent) -> tuple[Scratch, int]:
        """The places in it, and its size. x is never first, since windows look back from it."""
        inputs, points, depth = self.problem.inputs, self.tiles[block], self.depth(block)
        spectrum, cells = transforms.spectrum_bytes(points, self.size), 2 * math.prod(points)
        is_in_place, plane = inputs == block.outputs == 1, cells * self.size
        sizes = Scratch(
            spectra=inputs * depth.spectra * spectrum,
            product=0 if is_in_place else depth.slicing.levels * spectrum,
            x=inputs * plane,
            head=plane * self.exact,
            tails=self.parts * self.sums(block).channels,
            magnitudes=plane * self.exact,
            flags=cells,
            columns=cells,
            pending=size_of(Pending) + cells // _CELLS_PER_SCATTERED_INPUT * size_of(scatter.Input),
            strips=levels.STRIPS * points[0] * POINT_BYTES,
            notes=NOTES_BYTES,
        )
        # Vectors that start in an array may end a little past it.
        padded = (round_up(size + 2 * VECTOR_BYTES, LINE_BYTES) for size in sizes)
        *places, end = itertools.accumulate(padded, initial=0)
        scratch = Scratch(*places)
        return scratch._replace(product=0) if is_in_place else scratch, end

    def transfers(self, tables: Tables, block: Extent) -> tuple[int, int]:
        """The addresses of a block's `Staging` and `Finishing`."""
        problem, (shape, strides) = self.problem, self.staged(block)
        rows, columns = (
            staging.Line(
                cells=cells,
                step=slide.dilation if slide.taps > 1 else 1,
                advance=axis.stride,
                runs=(Run(-slide.before, 0, slide.taps - 1),),
                tap_cells=(),
            )
            for slide, axis, cells in zip(problem.slides, self.axes, shape[2:], strict=True)
        )
        x, out, lines = problem.x, problem.out, (rows, columns)
        spaced = (
            step * axis.spacing for step, axis in zip(out.strides[2:], self.axes, strict=True)
        )
        phase = dataclasses.replace(
            problem, out=out._replace(strides=Axes(*out.strides[:2], *spaced))
        )
        return (
            staging.staging(tables, x, problem.slides, lines, strides, problem.types, self.dtype),
            staging.finishing(tables, phase, self.sums(block), self.dtype),
        )

    def schedule(self) -> jobs.Schedule:
        problem, tables, size, block = self.problem, Tables(), self.size, self.blocking.block
        points, depth, geometry = self.tiles[block], self.depth(block), self.geometry(tables, block)
        tile, (scratch, scratch_bytes) = (
            transforms.tile(tables, points, self.dtype),
            self.scratch(block),
        )
        kernels = Kernels(
            tile=tables.add(tile),
            geometry=tables.add(geometry),
            start=round_up(problem.groups * self.panels.group_bytes, LINE_BYTES),
            is_shared=not self.panels.weight_stride,
            levels=depth.slicing.levels,
            has_magnitudes=depth.has_magnitudes,
            channel_bytes=depth.spectra * tile.spectrum_bytes,
            ratio=_bits(depth.slicing.ratio),
            largest_norm=_bits(depth.slicing.weight_norm),
            survey=survey.survey(size, self.exact),
            transform_tails=levels.transform_tails(size),
        )
        rows, columns = (
            Interleaving(axis.spacing, phases, slide.outputs)
            for axis, phases, slide in zip(self.axes, self.phases, problem.slides, strict=True)
        )
        stager, finisher = self.transfers(tables, block)
        details = Spectral(
            grid=Grid(self.whole, block),
            rows=rows,
            columns=columns,
            kernels=kernels,
            methods=self.compile(),
            prices=self.prices(block),
            scratch=scratch,
            usual_levels=self.usual_levels,
            most_inputs=geometry.cells // _CELLS_PER_SCATTERED_INPUT,
            scale=_bits(1 / math.prod(points)),
            errors=Errors(*map(_bits, precision.errors(points, self.filter))),
            largest_norm=_bits(depth.slicing.x_norm),
            staging=stager,
            finishing=finisher,
            sums=self.sums(block),
            out=problem.out.strides,
            parts=self.parts,
        )
        spectra_bytes = self.kernel_count * (FACTS_BYTES + problem.inputs * kernels.channel_bytes)
        transforming = jobs.Work(
            task=transform_kernels(size, self.exact),
            details=kernels,
            tables=tables,
            blocking=jobs.spread(self.kernel_count, self.preparation().cycles, self.available),
            scratch_bytes=geometry.cells * size
            + LINE_BYTES
            + levels.STRIPS * points[0] * POINT_BYTES,
        )
        task = spectral(size, self.exact, problem.is_compensated)
        return jobs.Schedule(
            f"{self.name} on tiles of {geometry.cells} cells, in {self.dtype}",
            jobs.Work(task, details, tables, self.blocking, scratch_bytes),
            (self.panels, points, geometry.pitch, self.exact, depth),
            Packing(self.panels, LINE_BYTES + spectra_bytes, transforming),
        )
