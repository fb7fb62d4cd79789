"""Plan the "global max", "global average" or "global rms" of each plane."""

import math

import numpy as np

from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L1_BYTES, LINE_BYTES
from ...kernels.cpu.toolkit import planes
from ...kernels.cpu.toolkit.channelwise import fold_lanes
from ...kernels.cpu.toolkit.planes import ADD_STEPS, ALL_STAGES, CONCLUDE, FIND_PEAKS, WORDS
from ...kernels.rules import reductions
from ...kernels.rules.axes import Axes
from ...problem.convolution import Problem
from ...problem.dtypes import FLOAT32, FLOAT64, format_of
from ...problem.geometry import ceil_div, round_up
from ...program.steps import Operand, Step, Temporary
from ..costs import PRICES, Counts
from ..engine import footprints, jobs, staging
from ..engine.blocking import Blocking, finish_time
from ..engine.footprints import count_pass
from .blocks import channel_blocks
from .parts import as_real

_LEAST_RUN_BYTES = 512  # of a pixel's channels in one task; hardware prefetches shorter runs badly
_AHEAD_BYTES = 4096  # along a row
_LEAST_CELLS = 8  # of a chunk, after which the states go to memory


class _PlanesPlanner:
    """With an `area`, x is one piece of planes that large."""

    def __init__(self, operation: str, problem: Problem, area: int = 0) -> None:
        self.problem, self.x, self.work = problem, problem.x, problem.types.precision
        self.reduction = reductions.Reduction(operation, format_of(self.work))
        self.estimates = operation == "global average" and self.work == FLOAT32 and not area
        (_, channels, rows, columns), strides = self.x.shape, self.x.strides
        self.area, self.size = area or rows * columns, self.work.itemsize
        self.lanes = fold_lanes(self.size)
        # How many planes share a vector.
        width = channels if 2 * channels <= self.lanes else self.lanes
        self.width = width = width if self.x.is_interleaved else 1
        # The sweep needs evenly spaced cells, and a vector's values side by side.
        self.in_place = (
            self.x.dtype == self.work
            and (rows == 1 or strides.rows == columns * strides.columns)
            and (width == 1 or strides.channels == self.size)
            and (width == self.lanes or strides.columns == width * self.size)
        )

    def layout(self, block: Axes) -> tuple[Axes, Axes, int, int]:
        """A chunk's shape, its strides where it is read, a word's bytes, and all the scratch."""
        (rows, columns), size = self.x.shape[2:], self.size
        pixel = block.channels * size if self.x.is_interleaved else size
        most = max(_LEAST_CELLS, L1_BYTES // pixel)
        chunk = block._replace(rows=min(rows, max(1, most // columns)), columns=min(columns, most))
        word_bytes = staging.spread_out(round_up(8 * block.images * block.channels, LINE_BYTES))
        if self.in_place:
            return chunk, self.x.strides, word_bytes, WORDS * word_bytes
        plane = chunk.rows * chunk.columns * size
        if self.width > 1:
            staged = Axes(block.channels * plane, size, chunk.columns * pixel, pixel)
        else:
            plane = staging.spread_out(plane)
            staged = Axes(block.channels * plane, plane, chunk.columns * size, size)
        return chunk, staged, word_bytes, WORDS * word_bytes + block.images * staged.images

    def count(self, counts: Counts, block: Axes) -> int:
        _, cells, _, kept_bytes = self.layout(block)
        x, size, shape = self.x, self.size, Axes(*block[:2], *self.x.shape[2:])
        passes = 1 + (self.reduction.has_sums and not self.estimates)
        vectors = math.prod(shape) / self.lanes
        counts.multiply_adds = vectors * (3 + self.estimates) * passes
        counts.sites = block.images * block.channels / self.width * (2 + passes)
        count_pass(counts, x, shape)
        if not self.in_place:
            staging.count_copy(counts, shape, x.strides, cells, x.dtype.itemsize, size)
            counts.touch(2 * math.prod(shape) * size, kept_bytes)
        elif passes > 1:
            runs, run_bytes = footprints.runs(x, shape)  # the second finds a small block cached
            counts.touch(runs * run_bytes, runs * run_bytes, runs)
        return kept_bytes

    def banded(self, blocking: Blocking, most: int, available: int) -> tuple[int, Blocking]:
        """Cut too few tasks into bands, if that repays a launch for each further stage."""
        bands, counts = min(most, available // math.gcd(blocking.tasks, available)), Counts()
        self.count(counts, Axes(*blocking.block[1:]))
        tasks = blocking.tasks * bands
        cycles = finish_time(counts.cycles / bands, tasks, available) + 2 * PRICES.launches
        if bands == 1 or blocking.tasks >= 2 * available or cycles >= blocking.cycles:
            return 1, blocking
        return bands, Blocking(blocking.block, tasks, min(tasks, available), cycles)

    def plan(self, available: int) -> jobs.Work:
        x, out, reduction = self.x, self.problem.out, self.reduction
        grain = Axes(1, _LEAST_RUN_BYTES // self.size if x.is_interleaved else 1, 1, 1)
        (whole, block), blocking = channel_blocks(out.shape, grain, self.count, available)
        chunk, cells, word_bytes, scratch_bytes = self.layout(Axes(*block[1:]))
        chunks = Grid(Extent(1, 1, 1, *x.shape[2:]), Extent(1, 1, 1, *chunk[2:]))
        chunk_count, chunk_cells = math.prod(map(ceil_div, *chunks)), chunk.rows * chunk.columns

        bands, blocking = self.banded(blocking, chunk_count, available)
        additions = chunk_cells // (self.lanes // self.width) + chunk_count
        is_across = self.width == self.lanes
        details = planes.PlanesJob(
            grid=Grid(whole._replace(outputs=bands), block),
            stage=ALL_STAGES,
            chunks=chunks,
            chunk_count=chunk_count,
            x=x.strides,
            convert=0 if self.in_place else staging.copier(x.dtype, self.work),
            staged_at=WORDS * word_bytes,
            cells=cells,
            ahead=self.in_place * (chunk_cells * cells.columns if is_across else _AHEAD_BYTES),
            word_bytes=word_bytes,
            area=self.area,
            bits=reductions.step_bits(self.area),
            error=_plain_mean_error(self.area, additions),
            deliver=staging.copier(FLOAT64 if reduction.has_sums else self.work, out.dtype),
            out=out.strides,
        )
        task = planes.reduce_planes(reduction, self.width, self.estimates)
        return jobs.Work(task, details, Tables(), blocking, scratch_bytes)


def _plain_mean_error(area: int, additions: int) -> int:
    """`PlanesJob.error`, if a chunk's lane and then the chunks take so many additions."""
    bits = reductions.step_bits(area)
    grid = 2 * bits if area >= reductions.COARSE_CELLS else bits
    # Each addition errs by half a unit at most, which leaves room for merging lanes and bands.
    return 2 ** max(0, 51 - grid) + additions + 16


def _only(stage: int, work: jobs.Work) -> jobs.Work:
    if stage == CONCLUDE:  # which reads no cells, and needs only the first band's tasks
        tasks = work.blocking.tasks // work.details.grid.whole.outputs
        work = work._replace(blocking=jobs.spread(tasks, 0, 1))
    return work._replace(details=work.details._replace(stage=stage))


@as_real
def whole_planes(step: Step, available: int) -> jobs.Planned:
    planner, (x, out) = _PlanesPlanner(step.operation, step.problem), step.operands
    work = planner.plan(available)
    bands = work.details.grid.whole.outputs
    if bands == 1:
        return [jobs.Launch(work, (x, out, out))]  # its states stay in scratch
    shape = bands, planes.SHARED_WORDS, *step.problem.out.shape[:2]
    states = Operand(Temporary(shape, np.dtype(np.int64)))
    stages = FIND_PEAKS, *[ADD_STEPS] * planner.reduction.has_sums, CONCLUDE
    return [jobs.Launch(_only(stage, work), (x, states, out)) for stage in stages]


def one_stage(step: Step, available: int) -> jobs.Planned:
    """A stage of a mean over planes in several pieces. Its details are the stage and their area."""
    stage, area = step.details
    work = _PlanesPlanner("global average", step.problem, area).plan(available=1)
    return [jobs.Launch(_only(stage, work), step.operands)]
