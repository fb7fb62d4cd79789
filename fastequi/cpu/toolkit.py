"""Plan the pools, translation and polyphase sampling. Each treats every channel apart."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import threads
from ..dtypes import FLOAT64, DType, format_of
from ..geometry import Slide
from ..kernels import reductions
from ..kernels.cpu import launch, move, planes, pool, target
from ..kernels.cpu.blocks import Extent, Grid
from ..kernels.cpu.copy import Axes
from ..kernels.cpu.finish import finish
from ..kernels.cpu.records import Tables
from ..kernels.cpu.stage import stage
from ..kernels.cpu.target import L1_BYTES, L2_BYTES, LINE_BYTES
from ..problem import Problem, View
from ..schedule import Schedule
from . import staging
from .blocking import Blocking, Cost, ceil_div, choose_blocks, round_up

Planner = Callable[[str, Problem, int], Schedule]

_RUN_BYTES = 2048
_BANDED_CYCLES = 100_000  # the least work on a plane that repays merging its bands


def _whole(shape: Axes) -> Extent:
    return Extent(1, *shape)


def _schedule(
    operation: str,
    problem: Problem,
    task: int,
    details: Any,
    tables: Tables,
    blocking: Blocking,
    scratch_bytes: int = 0,
) -> Schedule:
    job = launch.make_job(task, tables.add(details), blocking.tasks, scratch_bytes)
    address = tables.add(job)
    return Schedule(
        problem,
        f"cpu ({target.NAME})",
        operation,
        blocking.threads,
        blocking.tasks,
        blocking.threads * job.pitch,
        None,
        lambda *_: None,
        threads.launcher(job, address, blocking.threads),
        address,
        tables,
    )


def _strides(shape: Axes, size: int, interleaved: bool) -> Axes:
    if interleaved:
        return staging.interleaved_strides(shape, size, tight=True)
    return staging.planar_strides(shape, size)


def windows(operation: str, problem: Problem, available: int) -> Schedule:
    """The "max" or "average" of each window."""
    x, out, types, slides = problem.x, problem.out, problem.types, (problem.rows, problem.columns)
    rows, columns = slides
    work, parts = types.precision, 1 + types.is_complex
    size, lanes = work.itemsize, pool.fold_lanes(work.itemsize)
    few_channels = x.shape.channels * parts * 2 <= lanes and columns.stride > 1
    interleaved = x.is_interleaved and not few_channels

    def is_ready(array: View) -> bool:
        fastest = array.strides.channels if interleaved else array.strides.columns
        return array.dtype == work and fastest == size

    reads_x, writes_out = is_ready(x) and parts == 1, is_ready(out)
    is_padded = any(slide.before + slide.after for slide in slides)
    # A tap costs a load for each cell that it steps over, unless channels fill the lanes.
    gather = 1 if interleaved else columns.stride if columns.stride <= 3 else lanes
    one_pass, two_passes = problem.area * gather, (rows.taps + 3) * columns.stride
    two_passes += columns.taps * gather
    by_column = two_passes < one_pass

    def layout(block: Extent) -> tuple[Any, list[Axes], list[Axes], list[int]]:
        """The lines, and the shape, strides and end of the input, columns and results."""
        lines = staging.dense_line(rows, block.rows), staging.dense_line(columns, block.columns)
        result = Axes(*block[1:])
        wide = result._replace(columns=lines[1].cells)
        shapes = [wide._replace(rows=lines[0].cells), wide, result]
        strides = [_strides(shape, size, interleaved) for shape in shapes]
        ends = [LINE_BYTES]
        for used, step in zip(uses, strides, strict=True):
            ends.append(ends[-1] + used * round_up(block.images * step.images, LINE_BYTES))
        return lines, shapes, strides, ends[1:]

    def cost(block: Extent) -> Cost:
        _, shapes, _, ends = layout(block)
        passes = [staging.copy_cycles(shape, size, interleaved, False) for shape in shapes]
        cycles = passes[0] * (1 + uses[0]) + passes[2] * (min(one_pass, two_passes) / 3 + uses[2])
        spill = math.log(max(1, ends[-1] / L1_BYTES), L2_BYTES / L1_BYTES)
        return Cost(cycles * (1 + min(spill, 1) / 2), ends[-1])

    uses = is_padded or not reads_x, by_column, not writes_out
    whole = _whole(out.shape)._replace(groups=out.shape.channels * parts)
    grain = Extent(1, 1, 4 * lanes, 1, 1) if interleaved else Extent(1, 1, parts, 1, 4 * lanes)
    blocking, tables = choose_blocks(whole, grain, cost, available), Tables()
    lines, _, (staged, by_columns, results), ends = layout(blocking.block)
    details = pool.Pooling(
        Grid(whole, blocking.block),
        *(pool.Motion(slide.size, slide.taps, slide.stride, slide.before) for slide in slides),
        x.strides,
        reads_x,
        stage(),
        staging.staging(tables, x, slides, lines, staged, types, work),
        staged,
        pool.fold(format_of(work), operation == "average"),
        ends[0] * by_column,
        by_columns,
        0 if writes_out else ends[1],
        out.strides if writes_out else results,
        finish(),
        staging.finishing(tables, out, results, types, problem.options, work),
    )
    return _schedule(operation, problem, pool.pool(), details, tables, blocking, ends[-1])


def _by_parts(planner: Planner) -> Planner:
    """Extend a planner to complex arrays, whose real and imaginary parts it treats apart."""

    def plan(operation: str, problem: Problem, available: int) -> Schedule:
        if problem.x.dtype.kind != "c":
            return planner(operation, problem, available)
        real, imaginary = (
            planner(operation, _part(problem, part), available) for part in ("real", "imag")
        )

        def run(x: Any, weights: Any, out: Any) -> None:
            real.run(x.real, weights, out.real)
            imaginary.run(x.imag, weights, out.imag)

        return dataclasses.replace(real, problem=problem, run=run, job=0)

    return plan


def _part(problem: Problem, part: str) -> Problem:
    def halved(dtype: DType) -> DType:
        return np.dtype(format_of(dtype))

    def filled(slide: Slide) -> Slide:
        return slide._replace(fill=getattr(slide.fill, part))

    result = halved(problem.out.dtype)
    return dataclasses.replace(
        problem,
        x=problem.x._replace(dtype=halved(problem.x.dtype)),
        out=problem.out._replace(dtype=result),
        rows=filled(problem.rows),
        columns=filled(problem.columns),
        types=problem.types._replace(reads_complex=False, rounded=result, result=result),
    )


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
        across = x.is_interleaved and 2 * channels >= lanes
        fastest = x.strides.channels if across else x.strides.columns
        is_flat = height == 1 or x.strides.rows == width * x.strides.columns
        in_place = x.dtype == work and fastest == size and is_flat
        reduction = reductions.Reduction(operation, format_of(work))
        effort = 4 if reduction.has_sums else 1

        def cost(block: Extent) -> Cost:
            count = block.images * block.groups
            cycles = count * (cells * (effort + 3 * (not in_place)) / lanes + 3 * effort)
            # Planes that fit in the cache are read from it the second time.
            return Cost(cycles, count * max(64, min(cells * size, L2_BYTES // 4 // grain.groups)))

        # A pixel's channels stay together, since only long runs are prefetched well.
        grain = Extent(1, 1, min(channels, _RUN_BYTES // size) if x.is_interleaved else 1, 1, 1)
        most = max(16 if across else 4 * lanes, L1_BYTES // size // grain.groups)
        chunk = Extent(1, 1, 1, min(height, max(1, most // width)), min(width, most))
        chunks = ceil_div(height, chunk.rows) * ceil_div(width, chunk.columns)
        whole = _whole(out.shape)
        blocking = choose_blocks(whole, grain, cost, available, L2_BYTES // 2)
        self.bands = 1
        if blocking.cycles > _BANDED_CYCLES and 0 < blocking.tasks < 2 * available and not area:
            self.bands = min(chunks, available // math.gcd(blocking.tasks, available))
        tasks, block = blocking.tasks * self.bands, blocking.block
        self._blocking = blocking
        if self.bands > 1:
            self._blocking = blocking._replace(tasks=tasks, threads=min(tasks, available))

        plane = chunk.rows * chunk.columns * size
        if across:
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
            pitch,
            area or cells,
            reductions.step_bits(area or cells),
            planes.Stages(
                planes.find_peaks(reduction, across),
                planes.sum_steps(reduction, across) if reduction.has_sums else 0,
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
        return _schedule(
            self._operation, self._problem, task, details, Tables(), self._blocking, self._scratch
        )


@_by_parts
def whole_planes(operation: str, problem: Problem, available: int) -> Schedule:
    jobs = PlaneJobs(operation, problem, available)
    if jobs.bands == 1:
        return jobs.job("peaks", "sums", "conclude")
    peaks, sums, conclude = (jobs.job(name, "exchange") for name in ("peaks", "sums", "conclude"))
    shape = jobs.bands, reductions.STATE_WORDS, *problem.out.shape[:2]

    def run(x: Any, _: Any, out: Any) -> None:
        states = np.zeros(shape, np.int64)
        peaks.run(x, states, out)
        states[:] = states.max(0)
        if operation != "global max":
            sums.run(x, states, out)
            states[0, 2:] = states[:, 2:].sum(0)
        conclude.run(x, states, out)

    return dataclasses.replace(peaks, run=run, job=0)


def _moving_blocks(array: View, whole: Extent, available: int, weight: int = 1) -> Blocking:
    """Blocks that keep the array's rows and pixels whole."""

    def cost(block: Extent) -> Cost:
        shape, size = Axes(*block[1:]), array.dtype.itemsize
        return Cost(weight * staging.copy_cycles(shape, size, array.is_interleaved, False), 0)

    grain = Extent(1, 1, whole.groups if array.is_interleaved else 1, 1, whole.columns)
    return choose_blocks(whole, grain, cost, available)


def translation(operation: str, problem: Problem, available: int) -> Schedule:
    doubled = _as_real_cells(problem) if problem.types.is_complex else None
    if doubled is None:
        return _by_parts(_translation)(operation, problem, available)
    cells = doubled.columns.size // problem.columns.size
    return dataclasses.replace(_translation(operation, doubled, available, cells), problem=problem)


def _as_real_cells(problem: Problem) -> Problem | None:
    """A complex translation as one of twice the channels or columns, where memory allows that."""
    real, arrays, size = _part(problem, "real"), (problem.x, problem.out), problem.x.dtype.itemsize
    if any(slide.fill.real != slide.fill.imag for slide in (problem.rows, problem.columns)):
        return None
    if all(array.strides.channels == size for array in arrays):
        axis, columns = "channels", real.columns
    elif all(array.strides.columns == size for array in arrays) and problem.columns.mode in (
        "circular",
        "constant",
    ):
        doubled = {name: 2 * getattr(real.columns, name) for name in ("size", "before", "after")}
        axis, columns = "columns", real.columns._replace(**doubled)
    else:
        return None
    x, out = (
        View(
            array.shape._replace(**{axis: 2 * getattr(array.shape, axis)}),
            array.strides._replace(**{axis: size // 2}),
            array.dtype,
        )
        for array in (real.x, real.out)
    )
    return dataclasses.replace(real, x=x, out=out, columns=columns)


def _translation(operation: str, problem: Problem, available: int, cells: int = 1) -> Schedule:
    out, slides, tables = problem.out, (problem.rows, problem.columns), Tables()
    whole = _whole(out.shape)
    blocking = _moving_blocks(out, whole, available)
    lines = staging.dense_line(problem.rows, 1), staging.dense_line(problem.columns, 1)
    types = problem.types._replace(precision=out.dtype)
    details = move.Shifting(
        Grid(whole, blocking.block),
        stage(),
        staging.staging(tables, problem.x, slides, lines, out.strides, types, out.dtype),
        out.strides,
        cells,
    )
    return _schedule(operation, problem, move.shift(), details, tables, blocking)


@_by_parts
def sampling(operation: str, problem: Problem, available: int) -> Schedule:
    """Plan "downsample" or "upsample", at the phases that `run` takes in place of weights."""
    upward, stride, tables = operation == "upsample", problem.options.stride, Tables()
    coarse, fine = (problem.x, problem.out) if upward else (problem.out, problem.x)
    whole = _whole(coarse.shape)
    # Each image has its own phase, so a block holds one.
    share = ceil_div(available, max(whole.images, 1))
    one = _moving_blocks(coarse, whole._replace(images=1), share, math.prod(stride))
    tasks = one.tasks * whole.images
    workers = threads.worthwhile(one.cycles * tasks, min(available, tasks))
    details = move.Sampling(
        Grid(whole, one.block),
        coarse.strides,
        fine.strides,
        *stride,
        upward,
        staging.copier(problem.x.dtype, problem.out.dtype),
        tables.add([0]),
    )
    blocking = one._replace(tasks=tasks, threads=workers)
    return _schedule(operation, problem, move.sample(), details, tables, blocking)


PLANNERS: dict[str, Planner] = {
    "max": windows,
    "average": windows,
    "global max": whole_planes,
    "global average": whole_planes,
    "global rms": whole_planes,
    "translate": translation,
    "downsample": sampling,
    "upsample": sampling,
}
