"""Plan the FFT: exact for large kernels, or plain under `exact=False`."""

import functools
import math

import numpy as np

from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L2_BYTES, LINE_BYTES, VECTOR_BYTES
from ...kernels.cpu.fft import levels, scatter, settle, survey, windows
from ...kernels.cpu.fft.convolution import spectral
from ...kernels.cpu.fft.fourier import POINT_BYTES
from ...kernels.cpu.fft.job import Errors, Methods, Prices, Spectral
from ...kernels.cpu.fft.weights import FACTS_BYTES, Kernels, transform_kernels
from ...kernels.rules import summation
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.dtypes import FLOAT64
from ...problem.geometry import ceil_div, round_up
from ...program.schedule import Declined
from ..costs import PRICES, Counts
from ..engine import jobs, staging, threads
from ..engine.blocking import Blocking, finish_time
from ..engine.packing import Packing, panels_of
from ..fft import precision, tiling, transforms
from ..fft.layout import SPECTRA_BYTES, Layout, kernel_count
from .arrangements import COMPENSATED_STEPS
from .planner import Planner

_LEAST_AREA = 49
_MANY_OUTPUTS = 16
_SCRATCH_BYTES, _SCRATCH_PER_TAP = 12 << 20, 1 << 10  # whichever is more
_FLOAT64_LEVELS = 3  # which leave few outputs of noise pending


def _bits(value: float) -> int:
    return int(np.float64(value).view(np.int64))


class Fourier(Planner):
    name = "FFT"

    def __init__(self, problem: Problem, available: int) -> None:
        taps, self.exact = (problem.rows.taps, problem.columns.taps), problem.options.exact
        if self.exact and not summation.is_large(*taps):
            raise Declined("it is exact only for large kernels")
        if problem.area < _LEAST_AREA:
            raise Declined("the kernel is too small")
        if problem.outputs >= _MANY_OUTPUTS and problem.area < 2 * _LEAST_AREA:
            raise Declined("the kernel is too small for so many output channels")
        self.dtype = FLOAT64 if self.exact else problem.types.precision
        super().__init__(problem, available, self.dtype.itemsize)
        self.name += " with a rounding test" * self.exact
        self.parts, self.kernel_count = 1 + problem.types.is_complex, kernel_count(problem)
        self.panels = panels_of(problem, 1)._replace(packed=self.dtype, margin_bytes=VECTOR_BYTES)
        is_double = self.exact and problem.types.precision == FLOAT64
        self.usual_levels = _FLOAT64_LEVELS if is_double else 1
        self.sums_by_columns = summation.is_broad(*taps) and not problem.is_compensated

    @functools.cached_property
    def layouts(self) -> dict[Extent, Layout]:
        """The blocks worth trying, each in the smallest tile that holds its input."""
        problem, inputs = self.problem, self.problem.inputs
        spectra = self.usual_levels + problem.is_compensated  # that a kernel always has
        deepest = max(spectra, 3 * self.exact)
        arrays = (deepest + 1) * inputs + deepest * (inputs * problem.outputs > 1) + 4
        most_cells = min(
            max(_SCRATCH_BYTES, _SCRATCH_PER_TAP * problem.area) // (arrays * self.size),
            SPECTRA_BYTES // (spectra * self.kernel_count * inputs * self.size),
        )
        shares = {ceil_div(problem.outputs, n) for n in (1, 2, self.available)}
        found: dict[Extent, Layout] = {}
        for points, sides in tiling.tilings(problem, most_cells, self.lanes):
            for block in (Extent(round_up(n, self.parts), 1, 1, *sides) for n in shares):
                if block not in found:
                    found[block] = Layout(problem, self.dtype, block, points)
        return found

    @property
    def phases(self) -> tuple[int, int]:
        down, across = self.layouts[self.blocking.block].interleaving
        return down.phases, across.phases

    def count_transforms(self, counts: Counts, layout: Layout, count: float, among: float) -> None:
        rows, columns = layout.points
        points = count * rows * columns / self.lanes
        counts.fft_points += points
        counts.calls += count * (rows + columns) / self.lanes
        for length, strips in (rows, 1), (columns, 2):  # rows have a strip of twiddles too
            passes = len(transforms.radices(length))
            counts.butterflies += points * passes
            counts.touch(points * passes * POINT_BYTES, strips * length * POINT_BYTES)
        counts.touch(4 * points * POINT_BYTES, among)  # each axis reads them, and writes them

    def count_levels(self, counts: Counts, layout: Layout, levels: int) -> int:
        """Count the estimates of a block's outputs, and return the bytes that they pass over."""
        inputs, outputs, plane = self.problem.inputs, layout.block.outputs, layout.staged.channels
        kept = levels * plane * (2 * inputs + 1) + 2 * plane
        self.count_transforms(counts, layout, levels * (inputs + outputs), kept)
        products = inputs * outputs * levels * plane / POINT_BYTES
        counts.multiply_adds += 2 * (levels + 1) * products
        counts.touch(products * POINT_BYTES, kept + self.kernel_count * inputs * levels * plane)
        counts.touch(products * POINT_BYTES, kept)
        return kept

    def prices(self, layout: Layout) -> Prices:
        """By which a task chooses how to settle its outputs."""
        level, shape = Counts(), layout.filter
        self.count_levels(level, layout, 1)
        vectors = shape.rows * ceil_div(shape.columns, self.lanes)
        window = vectors * Counts(multiply_adds=3, unaligned_loads=2, l2_lines=2).cycles
        refining = window * shape.channels / (2 if self.sums_by_columns else 1)
        tap = Counts(
            multiply_adds=COMPENSATED_STEPS if shape.is_compensated else 1, unaligned_loads=2
        )
        return Prices(
            level=round(level.cycles / layout.block.outputs),
            flagging=round(Counts(copied_vectors=3 * layout.cells / self.lanes).cycles),
            refined_output=round(PRICES.calls + refining),
            ordered_vector=round(self.problem.taps * tap.cycles),
            scattered_input=round(PRICES.calls + 3 * window),
        )

    def count(self, counts: Counts, block: Extent) -> int:
        problem, layout = self.problem, self.layouts[block]
        self.count_arrays(counts, block)
        self.count_staging(counts, layout.shape, layout.staged)
        kept = self.count_levels(counts, layout, self.usual_levels)
        shape = Axes(1, 1, block.rows * block.outputs, block.columns)
        self.count_finishing(counts, shape, layout.sums)
        if layout.sums.columns > self.size and problem.options.activation:  # one value at a time
            counts.exponentials += math.prod(shape)
        if self.exact:
            # The survey of x, and the rounding test.
            counts.copied_vectors += (
                layout.cells / self.lanes * (problem.inputs + 2 * block.outputs)
            )
            prices, dtype = self.prices(layout), problem.types.precision
            share = precision.failures(layout.points, layout.filter, self.usual_levels, dtype)
            settling = share * math.prod(shape) * prices.refined_output
            deepening = 2 * block.outputs * prices.level
            counts.multiply_adds += min(settling, deepening) / PRICES.multiply_adds
        return kept

    def preparation(self, block: Extent | None = None) -> Counts:
        counts, layout = Counts(), self.layouts[block or self.blocking.block]
        count = self.kernel_count * self.problem.inputs * layout.spectra
        self.count_transforms(counts, layout, count, count * layout.staged.channels)
        return counts

    @functools.cached_property
    def blocking(self) -> Blocking:
        """The best of all tiles, since halving a block says little about its tile."""

        def judge(block: Extent) -> tuple[float, Blocking]:
            cycles, tasks = self.cost(block).cycles + PRICES.tasks, self.layouts[block].tasks
            workers = threads.worthwhile(cycles * tasks, min(self.available, tasks))
            blocking = Blocking(block, tasks, workers, finish_time(cycles, tasks, workers))
            if self.problem.reuses_weights:
                return blocking.cycles, blocking
            preparers = min(self.available, self.kernel_count)
            return blocking.cycles + self.preparation(block).cycles / preparers, blocking

        return min(map(judge, self.layouts))[1]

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
            refine=settle.sum_by_columns() if self.sums_by_columns else settle.refine(result_size),
            scatter=scatter.scatter(is_compensated),
        )

    def kernels(self, tables: Tables, layout: Layout) -> Kernels:
        spills = self.cost(layout.block).scratch_bytes > 4 * L2_BYTES
        tile = transforms.tile(tables, layout.points, self.dtype, prefetches=spills)
        return Kernels(
            tile=tables.add(tile),
            geometry=tables.add(layout.geometry(tables)),
            start=round_up(self.problem.groups * self.panels.group_bytes, LINE_BYTES),
            is_shared=self.kernel_count == 1,
            levels=layout.slicing.levels,
            has_magnitudes=layout.has_magnitudes,
            channel_bytes=layout.spectra * tile.spectrum_bytes,
            ratio=_bits(layout.slicing.ratio),
            largest_norm=_bits(layout.slicing.weight_norm),
            survey=survey.survey(self.size, self.exact),
            transform_tails=levels.transform_tails(self.size),
        )

    def schedule(self) -> jobs.Schedule:
        problem, tables, layout = self.problem, Tables(), self.layouts[self.blocking.block]
        kernels, (scratch, scratch_bytes) = self.kernels(tables, layout), layout.scratch()
        details = Spectral(
            grid=Grid(layout.whole, layout.block),
            rows=layout.interleaving[0],
            columns=layout.interleaving[1],
            kernels=kernels,
            methods=self.compile(),
            prices=self.prices(layout),
            errors=Errors(*map(_bits, precision.errors(layout.points, layout.filter))),
            scratch=scratch,
            usual_levels=self.usual_levels,
            most_inputs=layout.most_inputs,
            scale=_bits(1 / math.prod(layout.points)),
            largest_norm=_bits(layout.slicing.x_norm),
            staging=layout.staging(tables),
            finishing=layout.finishing(tables),
            sums=layout.sums,
            out=problem.out.strides,
            parts=self.parts,
        )
        transforming = jobs.Work(
            task=transform_kernels(self.size, self.exact),
            details=kernels,
            tables=tables,
            blocking=jobs.spread(self.kernel_count, self.preparation().cycles, self.available),
            scratch_bytes=layout.staged.channels + LINE_BYTES + layout.strips_bytes,
        )
        task = spectral(self.size, self.exact, problem.is_compensated)
        spectra_bytes = self.kernel_count * (FACTS_BYTES + problem.inputs * kernels.channel_bytes)
        return jobs.Schedule(
            f"{self.name} on tiles of {layout.cells} cells, in {self.dtype}",
            jobs.Work(task, details, tables, self.blocking, scratch_bytes),
            (self.panels, self.exact, layout.points, layout.pitch, layout.slicing),
            Packing(self.panels, LINE_BYTES + spectra_bytes, transforming),
        )
