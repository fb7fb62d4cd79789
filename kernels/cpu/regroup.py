"""Gather a strided view of a weight, (groups, outputs, inputs, rows, columns), in C order."""

from typing import Any, NamedTuple

from ..trace import loop
from .blocks import Grid, locate
from .compiler import traced_routine
from .copy import Axes, Copy
from .launch import Task
from .records import call_routine, load_record


class Strides(NamedTuple):
    groups: int
    within: Axes


class Regroup(NamedTuple):
    grid: Grid  # of groups and outputs
    shape: Axes  # of a group
    source: Strides
    target: Strides
    copy: int


@traced_routine(Task)
def regroup(task: Any) -> None:
    job = load_record(task.details, Regroup)
    at, size = locate(job.grid, task.number)
    for group in loop(at.groups, at.groups + size.groups):
        source, to = (
            base + group * strides.groups + at.outputs * strides.within[0]
            for base, strides in ((task.x, job.source), (task.out, job.target))
        )
        shape = Axes(size.outputs, *job.shape[1:])
        call_routine(job.copy, Copy(shape, source, job.source.within, to, job.target.within))
