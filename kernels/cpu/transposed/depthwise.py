"""A depthwise transposed convolution of a small stride, its phases interleaved in registers.

Made apart, each phase would store every other value of a row, which no vector unit does quickly.
Each output is the same chain of multiply-adds as it is then.
"""

import functools
import itertools
from contextlib import ExitStack
from typing import Any, NamedTuple

from ...ir.layout import Address
from ...ir.trace import FLOATS, Value, constant, fma, loop, minimum, when
from ...rules.axes import Axes, offset
from ..engine import target
from ..engine.blocks import Grid, locate
from ..engine.finish import finish
from ..engine.launch import task_routine
from ..engine.memory import broadcast, load, store
from ..engine.pack import first_panel
from ..engine.records import load_record
from ..engine.stage import stage
from .interleave import zipped

STRIP_ROWS = 2  # of y

# For each phase of an axis, in order: the (cell of y, tap of the weight) pairs that it sums.
Reads = tuple[tuple[tuple[int, int], ...], ...]


class Depthwise(NamedTuple):
    grid: Grid  # in steps of the stride
    staging: Address
    staged: Axes
    out: Axes
    rows: int  # of the result
    columns: int
    finishing: Address


@task_routine("x", "weights", "out")
def all_phases(task: Any, size: int, down: Reads, along: Reads) -> None:
    job, real, lanes = load_record(task.details, Depthwise), FLOATS[size], target.lanes(size)
    height, width = (sum(map(len, phases)) for phases in (down, along))
    at, block = locate(job.grid, task.number)
    start, shape = Axes(*at[1:]), Axes(*block[1:])
    stage(job.staging, task.x, task.scratch, start, shape)

    start = start._replace(rows=at.rows * len(down), columns=at.columns * len(along))
    shape = shape._replace(
        rows=minimum(block.rows * len(down), job.rows - start.rows),
        columns=minimum(block.columns * len(along), job.columns - start.columns),
    )
    corner = task.out + offset(start, job.out)

    def tile(y: Value, kernel: Value, out: Value, rows: Value, columns: Value) -> None:
        @functools.cache
        def cell(row: int, column: int) -> Value:
            return load(y + row * job.staged.rows + column * size, real, lanes)

        def phase(row: int, us: Any, vs: Any) -> Value:
            total = constant(0, real, lanes)
            for j, v in vs:
                for i, u in us:
                    weight = broadcast(kernel + (u * width + v) * size, real, lanes)
                    total = fma(cell(row + i, j), weight, total)
            return total + broadcast(kernel + height * width * size, real, lanes)

        with ExitStack() as nested:
            for row, (step, us) in enumerate(itertools.product(range(STRIP_ROWS), down)):
                nested.enter_context(when(rows > row))
                for part, values in enumerate(zipped([phase(step, us, vs) for vs in along])):
                    to = out + row * job.out.rows + part * lanes * size
                    store(to, values, columns - part * lanes)

    for image in loop(0, block.images):
        for group in loop(0, block.groups):
            kernel = first_panel(task.weights) + (at.groups + group) * (height * width + 1) * size
            for row in loop(0, block.rows, STRIP_ROWS):
                for column in loop(0, block.columns, lanes):
                    y = task.scratch + offset((image, group, row, column), job.staged)
                    place = image, group, row * len(down), column * len(along)
                    left: Any = shape.rows - place[2], shape.columns - place[3]
                    tile(y, kernel, corner + offset(place, job.out), *left)
    finish(job.finishing, corner, task.out, start, shape)
