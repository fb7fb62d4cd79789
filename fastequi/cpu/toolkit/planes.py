"""Plan the reduction of whole planes."""

import math
from typing import Any

import numpy as np

from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L1_BYTES, L2_BYTES, LAST_CACHE_BYTES, LINE_BYTES
from ...kernels.cpu.toolkit import plane_estimate, planes
from ...kernels.cpu.toolkit.channelwise import fold_lanes
from ...kernels.cpu.toolkit.plane_sweep import RESULT, WORDS
from ...kernels.rules import reductions
from ...kernels.rules.axes import Axes
from ...problem.arrays import Array
from ...problem.convolution import Problem
from ...problem.dtypes import FLOAT32, FLOAT64, format_of
from ...problem.geometry import ceil_div, round_up
from ...program.steps import Operand, Step, Temporary
from ..engine import jobs, staging
from ..engine.blocking import Blocking, Cost, choose_blocks
from .channelwise import as_real, whole_of

_RUN_BYTES = 512, 8192  # the least, to share work among threads, and what is best
_LEAD_BYTES = 4096  # how far ahead to fetch along a row
_LEAST_CELLS = 8  # of a chunk, after which the states go to memory
_BANDED_CYCLES = 200_000  # the least work on a plane that repays merging its bands


class PlaneJobs:
    """The "global max", "global average" or "global rms" of each plane, whole or in stages.

    The stages take states of shape (bands, words, images, channels). With an
    `area`, `x` is one piece of planes that large.
    """

    def __init__(self, operation: str, problem: Problem, available: int, area: int = 0) -> None:
        self._problem = problem
        x, out, work = problem.x, problem.out, problem.types.precision
        self._size, self._lanes = work.itemsize, fold_lanes(work.itemsize)
        _, channels, height, width = x.shape
        # How many planes share a vector.
        together = channels if 2 * channels <= self._lanes else self._lanes
        self._together = together if x.is_interleaved else 1
        self._in_place = x.dtype == work and self._is_packed()
        self._reduction = reduction = reductions.Reduction(operation, format_of(work))
        self.estimates = operation == "global average" and work == FLOAT32 and not area

        blocking = self._blocks(available)
        block, run = blocking.block, blocking.block.groups if x.is_interleaved else 1
        most = max(_LEAST_CELLS, L1_BYTES // self._size // run)
        chunk = Extent(1, 1, 1, min(height, max(1, most // width)), min(width, most))
        chunks = ceil_div(height, chunk.rows) * ceil_div(width, chunk.columns)
        self.bands = 1
        if blocking.cycles > _BANDED_CYCLES and 0 < blocking.tasks < 2 * available and not area:
            self.bands = min(chunks, available // math.gcd(blocking.tasks, available))
            tasks = blocking.tasks * self.bands
            blocking = blocking._replace(tasks=tasks, threads=min(tasks, available))
        self._blocking, area = blocking, area or height * width
        additions = chunk.rows * chunk.columns // (self._lanes // self._together) + chunks

        staged = self._staged(block, chunk)
        pitch = staging.spread_out(round_up(8 * block.images * block.groups, LINE_BYTES))
        result = FLOAT64 if reduction.has_sums else work
        self._scratch = WORDS * pitch
        self._scratch += 0 if self._in_place else block.images * staged.images
        self._details = planes.Planes(
            Grid(whole_of(out.shape)._replace(outputs=self.bands), block),
            Grid(Extent(1, 1, 1, height, width), chunk),
            chunks,
            x.strides,
            0 if self._in_place else staging.copier(x.dtype, work),
            staged,
            self._leads(block, chunk.rows * chunk.columns * (chunks > 1)),
            pitch,
            area,
            reductions.step_bits(area),
            _estimate_error(area, additions) if self.estimates else 0,
            planes.Stages(
                plane_estimate.estimate(self._together) if self.estimates else 0,
                plane_estimate.settle() if self.estimates else 0,
                planes.find_peaks(reduction, self._together),
                planes.sum_steps(reduction, self._together) if reduction.has_sums else 0,
                planes.conclude(reduction),
                staging.copier(FLOAT64),
            ),
            staging.copier(result, out.dtype),
            result.itemsize,
            out.strides,
        )

    def _is_packed(self) -> bool:
        """Whether a plane's cells are evenly spaced, and a vector's values lie side by side."""
        shape, strides, _ = self._problem.x
        return (
            (shape.rows == 1 or strides.rows == shape.columns * strides.columns)
            and (self._together == 1 or strides.channels == self._size)
            and (self._together == self._lanes or strides.columns == self._together * self._size)
        )

    def _blocks(self, available: int) -> Blocking:
        """Of whole planes."""
        x = self._problem.x
        cells = x.shape.rows * x.shape.columns
        effort = 4 if self.estimates else 8 if self._reduction.has_sums else 3  # for a vector
        cycles = cells * (effort + 3 * (not self._in_place)) / self._lanes + 3 * effort
        # Only long runs of a pixel's channels are prefetched well.
        least, run = (
            min(x.shape.channels, size // self._size) if x.is_interleaved else 1
            for size in _RUN_BYTES
        )
        # Planes that fit in the cache are read from it the second time.
        held = max(128, min(2 * cells * self._size, L2_BYTES // 2 // run))

        def cost(block: Extent) -> Cost:
            return Cost(block.images * block.groups * cycles, block.images * block.groups * held)

        whole = whole_of(self._problem.out.shape)
        return choose_blocks(whole, Extent(1, 1, least, 1, 1), cost, available)

    def _staged(self, block: Extent, chunk: Extent) -> Axes:
        size = self._size
        plane = chunk.rows * chunk.columns * size
        if self._together > 1:
            pixel = block.groups * size
            return Axes(block.groups * plane, size, chunk.columns * pixel, pixel)
        plane = staging.spread_out(plane)
        return Axes(block.groups * plane, plane, chunk.columns * size, size)

    def _leads(self, block: Extent, chunk_cells: int) -> planes.Leads:
        x = self._problem.x
        if not self._in_place:
            return planes.Leads(0, 0, False)
        if self._together == self._lanes and math.prod(x.shape) * self._size <= LAST_CACHE_BYTES:
            return planes.Leads(2 * LINE_BYTES, 2 * LINE_BYTES, False)  # the pixel's next channels
        held = block.images * block.groups * x.shape.rows * x.shape.columns * self._size
        chunk = chunk_cells * x.strides.columns
        return planes.Leads(
            chunk if self._together == self._lanes else _LEAD_BYTES, -chunk, held <= L2_BYTES // 2
        )

    def job(self, *names: str) -> jobs.Work:
        """The job that runs only the named `planes.Stages`."""
        stages = self._details.stages._asdict()
        chosen = planes.Stages(**{name: stages[name] * (name in names) for name in stages})
        details, task = self._details._replace(stages=chosen), planes.reduce_planes()
        blocking = self._blocking
        if not (
            chosen.estimate or chosen.peaks or chosen.sums
        ):  # only the first band's state, and no cell, is read
            blocking = jobs.spread(blocking.tasks // self.bands, 0, 1)
        return jobs.Work(task, details, Tables(), blocking, self._scratch)


def _estimate_error(area: int, additions: int) -> int:
    """`plane_estimate.Settling`'s, if a chunk's lane and then the chunks take so many additions."""
    bits = reductions.step_bits(area)
    grid = 2 * bits if area >= reductions.COARSE_CELLS else bits
    # Each addition errs by half a unit at most, which leaves room for merging lanes and bands.
    return 2 ** max(0, 51 - grid) + additions + 16


def merged(states: Array) -> Array:
    """Of the states of some planes' pieces, (pieces, ..., words, images, channels)."""
    total: Array = np.maximum.reduce(states)
    sums = np.s_[..., reductions.SUMS[0] : RESULT, :, :]
    np.add.reduce(states[sums], out=total[sums])
    return total


def one_stage(step: Step, available: int) -> jobs.Planned:
    """A stage of a mean over planes in several pieces. Its details are its name and their area."""
    stage, area = step.details
    work = PlaneJobs("global average", step.problem, 1, area).job(stage, "exchange")
    yield jobs.Launch(work, step.operands)


@as_real
def whole_planes(step: Step, available: int) -> jobs.Planned:
    stages, (x, out) = PlaneJobs(step.operation, step.problem, available), step.operands
    names = "estimate", "settle", "peaks", "sums", "conclude"
    if stages.bands == 1:
        yield jobs.Launch(stages.job(*names), (x, out, out))  # which exchanges no states
        return
    shape = stages.bands, WORDS, *step.problem.out.shape[:2]
    states = Operand(Temporary(shape, np.dtype(np.int64)))

    def run(
        estimate: Any, settle: Any, peaks: Any, sums: Any, conclude: Any, states: Any, out: Any
    ) -> None:
        states[...] = 0
        if stages.estimates:
            estimate()
            total, word = np.maximum.reduce(states), plane_estimate.SUM
            with np.errstate(invalid="ignore"):  # infinities of both signs
                np.add.reduce(states[:, word].view(float), out=total[word].view(float))
            states[0] = total
            settle()
            if not np.isnan(out).any():
                return
            states[1:] = states[0]
        peaks()
        if step.operation != "global max":
            states[:] = np.maximum.reduce(states)
            sums()
        states[0] = merged(states)
        conclude()

    launches = [jobs.Launch(stages.job(name, "exchange"), (x, states, out)) for name in names]
    yield jobs.Script(run, launches, (states, out))
