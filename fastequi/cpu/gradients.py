"""The CPU as a `gradients.steps.Device`."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..arrays import Array
from ..dispatch import dispatch
from ..dtypes import DType
from ..gradients.steps import Run, Sums, Together
from ..kernels.cpu import launch
from ..kernels.cpu.blocks import Extent, Grid
from ..kernels.cpu.copy import Axes
from ..kernels.cpu.fold import Fold, fold
from ..kernels.cpu.records import Tables
from ..kernels.cpu.regroup import Regroup, Strides, regroup
from ..kernels.cpu.together import Member, Members, together
from ..kernels.folding import Addition
from ..problem import Problem
from ..schedule import Schedule
from .blocking import ceil_div, round_up
from .staging import copier
from .weight_grad import weight_sums

_TASK_VALUES = 8192
_NUMPY_VALUES = 256  # NumPy gathers as few as these sooner than a job starts


class Cpu(NamedTuple):
    available: int  # threads

    def empty(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def convolve(self, problem: Problem) -> Schedule:
        return dispatch(problem, self.available)

    def weight_sums(self, problem: Problem) -> Sums:
        return weight_sums(problem, self.available)

    def together(self, schedules: Sequence[Schedule], offsets: Sequence[int]) -> Together:
        if list(offsets) == [0]:
            return Together(operator.itemgetter(0), schedules[0].run, schedules)
        tables, workspaces, end = Tables(), {}, 0
        for schedule in schedules:
            if schedule.job not in workspaces:
                workspaces[schedule.job] = end
                end += schedule.scratch_bytes // schedule.threads
        members = [
            Member(s.job, at, workspaces[s.job]) for s, at in zip(schedules, offsets, strict=True)
        ]
        tasks = max(schedule.tasks for schedule in schedules)
        details = Members(tables.add(members), len(members), tasks)
        workers = max(schedule.threads for schedule in schedules)
        run = _runner(tables, together(), details, tasks, workers, end)

        def bundle(prepared: list[Array]) -> tuple[Array, Any]:
            return np.array([array.ctypes.data for array in prepared], np.int64), prepared

        return Together(bundle, lambda x, weights, out: run(x, weights[0], out), schedules)

    def fold(self, additions: Sequence[Addition], planes: tuple[int, int], precision: DType) -> Run:
        tables, (images, channels) = Tables(), planes
        cells = sum(addition.cells for addition in additions)
        block = round_up(ceil_div(_TASK_VALUES, cells), 16 if channels > 16 else 1)
        grid = Grid(
            Extent(1, images, channels, 1, 1), Extent(1, ceil_div(block, channels), block, 1, 1)
        )
        tasks, details = _tasks(grid), Fold(grid, tables.add(additions), len(additions))
        workers = threads.worthwhile(images * channels * cells, min(self.available, tasks))
        return _runner(tables, fold(precision.itemsize), details, tasks, workers)

    def regroup(self, weight: Array, precision: DType) -> Array:
        shape = (-1, *weight.shape[2:])
        if weight.size <= _NUMPY_VALUES or weight.dtype.kind == "c":
            return weight.reshape(shape)
        gathered = np.empty(weight.shape, precision)
        run = _regrouper(weight.shape, weight.strides, weight.dtype, precision, self.available)
        run(weight, weight, gathered)
        return gathered.reshape(shape)


@functools.lru_cache(256)
def _regrouper(shape: Any, strides: Any, source: DType, precision: DType, available: int) -> Run:
    groups, outputs = shape[:2]
    dense = [precision.itemsize * math.prod(shape[axis + 1 :]) for axis in range(5)]
    # Neighbouring outputs share the source's cache lines.
    block = round_up(ceil_div(_TASK_VALUES, math.prod(shape[2:])), 16)
    grid = Grid(Extent(outputs, 1, groups, 1, 1), Extent(block, 1, ceil_div(block, outputs), 1, 1))
    sides = (Strides(side[0], Axes(*side[1:])) for side in (strides, dense))
    details = Regroup(grid, Axes(*shape[1:]), *sides, copier(source, precision))
    workers = threads.worthwhile(math.prod(shape), min(available, _tasks(grid)))
    return _runner(Tables(), regroup(), details, _tasks(grid), workers)


def _tasks(grid: Grid) -> int:
    return math.prod(map(ceil_div, *grid))


def _runner(
    tables: Tables, task: int, details: Any, tasks: int, workers: int, scratch: int = 0
) -> Run:
    job = launch.make_job(task, tables.add(details), tasks, scratch)
    run = threads.launcher(job, tables.add(job), workers)
    run.keep_alive = tables  # type: ignore[attr-defined]
    return run
