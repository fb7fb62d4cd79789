"""Gather the taps of a weight that one piece of a transposed convolution uses."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array, c_strides
from ..gradients.program import Taps
from ..kernels.cpu import target
from ..kernels.cpu.blocks import Extent, Grid
from ..kernels.cpu.copy import Axes
from ..kernels.cpu.records import Tables
from ..kernels.cpu.regroup import Regroup, Strides, regroup
from ..problem import Problem, Spec
from ..schedule import Schedule
from ..weights import real_weights
from . import jobs
from .blocking import ceil_div, round_up
from .packing import view_packer
from .staging import copier

_TASK_VALUES = 8192
_NUMPY_VALUES = 2048  # NumPy gathers as few as these sooner than a job does


def taps_preparer(
    taps: Taps, weight: Spec, schedule: Schedule, available: int
) -> Callable[[Array, Array | None], Any]:
    """`schedule.prepare` for some taps of weights with this shape, type and strides."""
    problem = schedule.problem
    start, shape, strides = taps.view(weight, problem.groups)
    lowest = start + sum(
        min(0, (n - 1) * step) for n, step in zip(shape[3:], strides[3:], strict=True)
    )
    if lowest == 0 and (in_place := view_packer(schedule, weight.dtype, shape, strides)):
        return in_place
    gather = _gatherer(taps, weight, problem, available)
    return lambda array, bias: schedule.prepare(*real_weights(problem, gather(array), bias))


def _gatherer(
    taps: Taps, weight: Spec, problem: Problem, available: int
) -> Callable[[Array], Array]:
    """`taps.of`, made quick for weights with this shape, type and strides."""
    count, precision = math.prod(weight.shape), problem.types.precision
    if count <= _NUMPY_VALUES:
        indices = np.ascontiguousarray(
            taps.of(np.arange(count).reshape(weight.shape), problem.groups)
        )
        return lambda array: array.take(indices)
    if weight.dtype.kind == "c":
        return lambda array: taps.of(array, problem.groups)

    start, shape, strides = taps.view(weight, problem.groups)
    (groups, outputs), size = shape[:2], precision.itemsize
    cells = np.add.outer(
        *(np.arange(n) * step for n, step in zip(shape[3:], strides[3:], strict=True))
    ).ravel()
    lanes, apart = np.divmod(cells - cells.min(), size)
    picks: tuple[int, ...] = ()
    if (
        weight.dtype == precision
        and not apart.any()
        and 0 < lanes.max() < target.lanes(size) >= len(lanes)
        and target.FREE_MASKS
    ):
        start, picks = start + int(cells.min()), tuple(lanes.tolist())
    # Neighbouring outputs share the source's cache lines.
    block = round_up(ceil_div(_TASK_VALUES, math.prod(shape[2:])), 16)
    grid = Grid(Extent(outputs, 1, groups, 1, 1), Extent(block, 1, ceil_div(block, outputs), 1, 1))
    here, there = (Strides(side[0], Axes(*side[1:])) for side in (strides, c_strides(shape, size)))
    details = Regroup(grid, Axes(*shape[1:]), start, here, there, copier(weight.dtype, precision))
    blocking = jobs.spread(math.prod(map(ceil_div, *grid)), math.prod(shape) / 2, available)
    work = jobs.Work(regroup(size, picks), details, Tables(), blocking)
    run, *_ = jobs.launcher(work)
    result = (groups * outputs, *shape[2:])[-len(weight.shape) :]

    def gather(array: Array, _keep_alive: Tables = work.tables) -> Array:
        gathered = np.empty(result, precision)
        run(array, array, gathered)
        return gathered

    return gather
