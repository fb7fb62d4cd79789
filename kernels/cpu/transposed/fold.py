"""Carry out a list of `Addition`s, in order, on some planes."""

from typing import Any, NamedTuple

from ...ir.layout import Address
from ...ir.trace import FLOATS, Value, branches, loop, select
from ...rules.folding import Addition
from ..engine import target
from ..engine.blocks import Grid, locate
from ..engine.launch import task_routine
from ..engine.memory import load, store
from ..engine.records import load_record


class Folding(NamedTuple):
    grid: Grid  # of images, and of channels as groups
    additions: Address
    addition_count: int


def _add_line(source: Value, to: Value, steps: Any, count: Value, size: int) -> None:
    real, lanes = FLOATS[size], target.lanes(size)
    for contiguous in branches(steps[0].equals(size) & steps[1].equals(size)):
        for i in loop(0, count, lanes if contiguous else 1):
            extent = (lanes, count - i) if contiguous else (1, None)
            term, total = source + i * steps[0], to + i * steps[1]
            store(total, load(total, real, *extent) + load(term, real, *extent), extent[1])


@task_routine("buffer", "out")
def fold(task: Any, size: int) -> None:
    job = load_record(task.details, Folding)
    at, block = locate(job.grid, task.number)
    for image in loop(at.images, at.images + block.images):
        for index in loop(0, job.addition_count):
            add = load_record(job.additions, Addition, index)
            sides = add.source, add.target
            bases = task.buffer, select(add.into_out > 0, task.out, task.buffer)
            source, to = (
                base + side.start + image * side.images + at.groups * side.channels
                for base, side in zip(bases, sides, strict=True)
            )
            by_pixel = add.target.channels.equals(size) & (block.groups >= 4)
            inner = [select(by_pixel, side.channels, side.cells) for side in sides]
            outer = [select(by_pixel, side.cells, side.channels) for side in sides]
            length = select(by_pixel, block.groups, add.cells)
            for i in loop(0, select(by_pixel, add.cells, block.groups)):
                _add_line(source + i * outer[0], to + i * outer[1], inner, length, size)
