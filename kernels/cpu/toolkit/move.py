"""Move cells without computing: translation, and the grids of polyphase sampling."""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...rules.axes import Axes, offset
from ..engine.blocks import Grid
from ..engine.copy import Copy
from ..engine.launch import task_routine
from ..engine.records import call_routine, load_record
from ..engine.stage import stage
from .channelwise import locate_axes


class Stride(NamedTuple):
    rows: int
    columns: int


class ShiftJob(NamedTuple):
    grid: Grid  # groups are channels
    staging: Address  # whose scratch is the output
    out: Axes


class SampleJob(NamedTuple):
    grid: Grid  # over the coarse array, an image to a block
    coarse: Axes
    fine: Axes
    stride: Stride
    copy: Routine
    zero: Address


@task_routine("x", "shift", "out")
def shift(task: Any) -> None:
    """A translation is padding on one side and cropping on the other, so staging does it all.

    The shift is an operand, so that one job serves every shift.
    """
    job = load_record(task.details, ShiftJob)
    at, shape = locate_axes(job.grid, task.number)
    down, right = (load_record(task.shift, int, axis) for axis in (0, 1))
    start = at._replace(rows=at.rows - down, columns=at.columns - right)
    to = task.out + offset(at, job.out)
    stage(job.staging, task.x, to, start, shape)


def stretched(axes: Any, stride: Any) -> Axes:
    """A shape or strides, times the stride along the rows and the columns."""
    return Axes(axes.images, axes.channels, axes.rows * stride[0], axes.columns * stride[1])


@task_routine("x", "phases", "out")
def sample(task: Any, upward: bool) -> None:
    """Copy one grid of the fine array to the coarse one, or back between zeros."""
    job = load_record(task.details, SampleJob)
    at, shape = locate_axes(job.grid, task.number)
    phase = offset(load_record(task.phases, Stride, at.images), job.fine[2:])
    grid = stretched(job.fine, job.stride)
    fine, coarse = offset(at, grid), offset(at, job.coarse)
    if upward:
        zeros = job.zero, Axes(0, 0, 0, 0)
        call_routine(
            job.copy, Copy(stretched(shape, job.stride), *zeros, task.out + fine, job.fine)
        )
        source, target = (task.x + coarse, job.coarse), (task.out + fine + phase, grid)
    else:
        source, target = (task.x + fine + phase, grid), (task.out + coarse, job.coarse)
    call_routine(job.copy, Copy(shape, *source, *target))
