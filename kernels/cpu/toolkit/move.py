"""Move cells without computing: translation, and the grids of polyphase sampling."""

from typing import Any, NamedTuple

from ...ir.trace import branches
from ...rules.axes import Axes, offset
from ..engine.blocks import Grid
from ..engine.copy import Copy
from ..engine.launch import task_routine
from ..engine.records import call_routine, load_record
from ..engine.stage import Stage
from .channelwise import locate_axes


class Shifting(NamedTuple):
    grid: Grid  # groups are channels
    stage: int
    staging: int  # whose scratch is the output
    out: Axes


class Sampling(NamedTuple):
    grid: Grid  # over the coarse array, an image to a block
    coarse: Axes
    fine: Axes
    row_stride: int
    column_stride: int
    upward: int
    copy: int
    zero: int  # the address of one


@task_routine("x", "shift", "out")
def shift(task: Any) -> None:
    """A translation is padding on one side and cropping on the other, so staging does it all.

    The shift is an operand, so that one job serves every shift.
    """
    job = load_record(task.details, Shifting)
    at, shape = locate_axes(job.grid, task.number)
    to = task.out + offset(at, job.out)
    down, right = (load_record(task.shift, int, axis) for axis in (0, 1))
    start = at._replace(rows=at.rows - down, columns=at.columns - right)
    call_routine(job.stage, Stage(job.staging, task.x, to, start, shape, 0))


def stretched(axes: Any, job: Any) -> Axes:
    """A shape or strides, times the job's stride along the rows and the columns."""
    return Axes(axes[0], axes[1], axes.rows * job.row_stride, axes.columns * job.column_stride)


@task_routine("x", "phases", "out")
def sample(task: Any) -> None:
    """Copy one grid of the fine array to or from the coarse one."""
    job = load_record(task.details, Sampling)
    at, shape = locate_axes(job.grid, task.number)
    row, column = (load_record(task.phases, int, 2 * at.images + axis) for axis in (0, 1))
    grid, phase = stretched(job.fine, job), row * job.fine.rows + column * job.fine.columns
    fine, coarse = offset(at, grid), offset(at, job.coarse)
    for upward in branches(job.upward > 0):
        if upward:
            zeros = Copy(
                stretched(shape, job), job.zero, Axes(0, 0, 0, 0), task.out + fine, job.fine
            )
            call_routine(job.copy, zeros)
            block = Copy(shape, task.x + coarse, job.coarse, task.out + fine + phase, grid)
        else:
            block = Copy(shape, task.x + fine + phase, grid, task.out + coarse, job.coarse)
        call_routine(job.copy, block)
