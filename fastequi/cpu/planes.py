"""Plan the reduction of whole planes."""

import dataclasses
import math
from typing import Any

import numpy as np

from ..arrays import Array
from ..dtypes import FLOAT64, format_of
from ..kernels import reductions
from ..kernels.cpu import planes, pool
from ..kernels.cpu.blocks import Extent, Grid
from ..kernels.cpu.copy import Axes
from ..kernels.cpu.records import Tables
from ..kernels.cpu.target import L1_BYTES, L2_BYTES, LINE_BYTES
from ..problem import Problem
from ..schedule import Schedule
from . import jobs, staging
from .blocking import Cost, ceil_div, choose_blocks, round_up
from .channelwise import as_real, whole_of

_RUN_BYTES = 8192
_LEAST_CELLS = 8  # of a chunk, after which the states go to memory
_BANDED_CYCLES = 100_000  # the least work on a plane that repays merging its bands


class PlaneJobs:
    """The "global max", "global average" or "global rms" of each plane, whole or in stages.

    The stages take states of shape (bands, words, images, channels) in place of weights. With an
    `area`, `x` is one piece of planes that large.
    """

    def __init__(self, operation: str, problem: Problem, available: int, area: int = 0) -> None:
        self._operation, self._problem = operation, problem
        x, out, work = problem.x, problem.out, problem.types.precision
        size, (_, channels, height, width) = work.itemsize, x.shape
        lanes, cells = pool.fold_lanes(size), height * width
        # How many planes share a vector.
        together = 1 if not x.is_interleaved else channels if 2 * channels <= lanes else lanes
        is_flat = height == 1 or x.strides.rows == width * x.strides.columns
        in_place = x.dtype == work and is_flat
        in_place &= together == 1 or x.strides.channels == size
        in_place &= together == lanes or x.strides.columns == together * size
        reduction = reductions.Reduction(operation, format_of(work))
        effort = 4 if reduction.has_sums else 1

        def cost(block: Extent) -> Cost:
            count = block.images * block.groups
            cycles = count * (cells * (effort + 3 * (not in_place)) / lanes + 3 * effort)
            # Planes that fit in the cache are read from it the second time.
            return Cost(
                cycles, count * max(128, min(2 * cells * size, L2_BYTES // 2 // grain.groups))
            )

        # A pixel's channels stay together, since only long runs are prefetched well.
        grain = Extent(1, 1, min(channels, _RUN_BYTES // size) if x.is_interleaved else 1, 1, 1)
        most = max(_LEAST_CELLS, L1_BYTES // size // grain.groups)
        chunk = Extent(1, 1, 1, min(height, max(1, most // width)), min(width, most))
        chunks = ceil_div(height, chunk.rows) * ceil_div(width, chunk.columns)
        whole = whole_of(out.shape)
        blocking = choose_blocks(whole, grain, cost, available)
        self.bands = 1
        if blocking.cycles > _BANDED_CYCLES and 0 < blocking.tasks < 2 * available and not area:
            self.bands = min(chunks, available // math.gcd(blocking.tasks, available))
        tasks, block = blocking.tasks * self.bands, blocking.block
        self._blocking = blocking
        if self.bands > 1:
            self._blocking = blocking._replace(tasks=tasks, threads=min(tasks, available))

        plane = chunk.rows * chunk.columns * size
        if together > 1:
            pixel = block.groups * size
            staged = Axes(block.groups * plane, size, chunk.columns * pixel, pixel)
        else:
            plane = staging.spread_out(plane)
            staged = Axes(block.groups * plane, plane, chunk.columns * size, size)
        pitch = staging.spread_out(round_up(8 * block.images * block.groups, LINE_BYTES))
        result = FLOAT64 if reduction.has_sums else work
        self._scratch = (reductions.STATE_WORDS + 1) * pitch
        self._scratch += 0 if in_place else block.images * staged.images
        self._details = planes.Planes(
            Grid(whole._replace(outputs=self.bands), block),
            Grid(Extent(1, 1, 1, height, width), chunk),
            chunks,
            x.strides,
            0 if in_place else staging.copier(x.dtype, work),
            staged,
            in_place and block.images * block.groups * cells * size <= L2_BYTES // 2,
            chunk.rows * chunk.columns * x.strides.columns * (in_place and chunks > 1),
            pitch,
            area or cells,
            reductions.step_bits(area or cells),
            planes.Stages(
                planes.find_peaks(reduction, together),
                planes.sum_steps(reduction, together) if reduction.has_sums else 0,
                planes.conclude(reduction),
                staging.copier(FLOAT64),
            ),
            staging.copier(result, out.dtype),
            result.itemsize,
            out.strides,
        )

    def job(self, *names: str) -> Schedule:
        """The job that runs only the named `planes.Stages`."""
        stages = self._details.stages._asdict()
        chosen = planes.Stages(**{name: stages[name] * (name in names) for name in stages})
        details, task = self._details._replace(stages=chosen), planes.reduce_planes()
        blocking = self._blocking
        if not (chosen.peaks or chosen.sums):  # only the first band's state, and no cell, is read
            blocking = jobs.spread(blocking.tasks // self.bands, 0, 1)
        work = jobs.Work(task, details, Tables(), blocking, self._scratch)
        return jobs.schedule(self._problem, self._operation, work)


def merged(states: Array) -> Array:
    """Of the states of some planes' pieces, (pieces, ..., words, images, channels)."""
    total: Array = np.maximum.reduce(states)
    sums = np.s_[..., reductions.SUMS[0] :, :, :]
    np.add.reduce(states[sums], out=total[sums])
    return total


@as_real
def whole_planes(operation: str, problem: Problem, available: int) -> Schedule:
    stages = PlaneJobs(operation, problem, available)
    if stages.bands == 1:
        return stages.job("peaks", "sums", "conclude")
    peaks, sums, conclude = (stages.job(name, "exchange") for name in ("peaks", "sums", "conclude"))
    shape = stages.bands, reductions.STATE_WORDS, *problem.out.shape[:2]

    def run(x: Any, _: Any, out: Any) -> None:
        states = np.zeros(shape, np.int64)
        peaks.run(x, states, out)
        if operation != "global max":
            states[:] = np.maximum.reduce(states)
            sums.run(x, states, out)
        conclude.run(x, merged(states), out)

    return dataclasses.replace(peaks, run=run, job=0)
