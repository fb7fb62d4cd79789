"""Gather a strided view of a weight, (groups, outputs, inputs, rows, columns), in C order."""

from typing import Any, NamedTuple

from ..trace import FLOATS, constant, loop, shuffle
from . import target
from .blocks import Grid, locate
from .compiler import traced_routine
from .copy import Axes, Copy, offset
from .launch import Task
from .memory import load, store
from .records import call_routine, load_record


class Strides(NamedTuple):
    groups: int
    within: Axes


class Regroup(NamedTuple):
    grid: Grid  # of groups and outputs
    shape: Axes  # of a group
    start: int  # the view's offset; with `picks`, that of its kernel's lowest address
    source: Strides
    target: Strides
    copy: int


@traced_routine(Task)
def regroup(task: Any, size: int, picks: tuple[int, ...]) -> None:
    """A kernel that lies within one vector moves as one, and `picks` are its lanes in order."""
    job, lanes = load_record(task.details, Regroup), target.lanes(size)
    at, block = locate(job.grid, task.number)
    for group in loop(at.groups, at.groups + block.groups):
        source, to = (
            base + group * strides.groups + at.outputs * strides.within[0]
            for base, strides in ((task.x + job.start, job.source), (task.out, job.target))
        )
        if not picks:
            shape = Axes(block.outputs, *job.shape[1:])
            call_routine(job.copy, Copy(shape, source, job.source.within, to, job.target.within))
            continue
        for channel in loop(0, job.shape[1]):
            for output in loop(0, block.outputs):
                here, there = (
                    offset((output, channel), s.within[:2]) for s in (job.source, job.target)
                )
                kernel = load(source + here, FLOATS[size], lanes, constant(max(picks) + 1))
                store(
                    to + there,
                    shuffle(kernel, kernel, (picks * lanes)[:lanes]),
                    constant(len(picks)),
                )
