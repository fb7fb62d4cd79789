"""The maximum or average of each window of a block."""

from typing import Any, NamedTuple

from ..formats import stored_type
from ..reductions import fold_window
from ..trace import Cell, Value, constant, select, when
from . import target
from .blocks import Grid, locate
from .compiler import traced_routine
from .copy import Axes, Copy, arranged, load_every, offset, vectors, walk
from .finish import Finish
from .launch import Task
from .memory import store
from .records import call_routine, load_record
from .stage import Stage

_VECTOR_STEPS = (1, 2, 3)


class Taps(NamedTuple):
    cells: int
    step: int  # in bytes


class Fold(NamedTuple):
    block: Copy  # from each window's first cell to its result
    down: Taps
    across: Taps
    divisor: int  # of a sum


class Motion(NamedTuple):
    """How the window moves along one axis."""

    size: int
    taps: int
    stride: int
    before: int


class Pooling(NamedTuple):
    grid: Grid  # groups are channels
    rows: Motion
    columns: Motion
    x: Axes
    reads_x: int  # whether windows clear of the padding can be folded where they lie
    stage: int
    staging: int
    staged: Axes
    fold: int
    column_offset: int  # where in scratch each column's result waits; 0 to fold in one pass
    column_strides: Axes
    result_offset: int  # where in scratch results wait for `finish`; 0 if they are made in `out`
    result_strides: Axes
    finish: int
    finishing: int


def fold_lanes(size: int) -> int:
    return min(32, target.lanes(size))


@traced_routine(Fold)
def fold(job: Any, form: str, averages: bool) -> None:
    """target = the fold of source[down, across], with the target's fastest axis in the lanes."""
    block, size = job.block, int(form[2:])

    def window(first: Value, step: int, lanes: int, count: Value | None) -> Value:
        def read(row: Value, column: Value) -> Value:
            address = first + column * job.across.step + row * job.down.step
            return load_every(step, address, form, lanes, count)

        result = Cell(fold_window(read, job.down.cells, job.across.cells, form, averages))
        if averages:
            with when(job.divisor > 1):
                result.value /= job.divisor.cast("sitofp", stored_type(form))
        return result.value

    *outer, inner = axes = arranged(block.shape, block.source_strides, block.target_strides)
    lanes, done = fold_lanes(size), constant(0).equals(1)
    for step in _VECTOR_STEPS:
        fits = inner.target.equals(size) & inner.source.equals(step * size)
        done |= fits
        with when(fits):
            for source, to in walk(outer, block.source, block.target):
                for i, count in vectors(inner.length, lanes):
                    store(
                        to + i * size, window(source + i * step * size, step, lanes, count), count
                    )
    with when(~done):
        for source, to in walk(axes, block.source, block.target):
            store(to, window(source, 1, 1, None))


def locate_axes(grid: Any, number: Value) -> tuple[Any, Any]:
    """`locate` for a grid whose groups are channels."""
    at, size = locate(grid, number)
    return Axes(*at[1:]), Axes(*size[1:])


def choose(condition: Value, chosen: Any, otherwise: Any) -> Any:
    """`select` for two sets of strides."""
    return chosen._make(select(condition, *pair) for pair in zip(chosen, otherwise, strict=True))


def _reach(motion: Any, first: Value, outputs: Value) -> tuple[Value, Value, Value]:
    """The first cell that some outputs read, how many they span, and whether all are in `x`."""
    start = first * motion.stride - motion.before
    cells = (outputs - 1) * motion.stride + motion.taps
    return start, cells, (start >= 0) & (start + cells <= motion.size)


@traced_routine(Task)
def pool(task: Any) -> None:
    job = load_record(task.details, Pooling)
    rows, columns = job.rows, job.columns
    at, shape = locate_axes(job.grid, task.number)
    top, _, rows_inside = _reach(rows, at.rows, shape.rows)
    left, width, columns_inside = _reach(columns, at.columns, shape.columns)

    in_place = (job.reads_x > 0) & rows_inside & columns_inside
    with when(~in_place):
        call_routine(job.stage, Stage(job.staging, task.x, task.scratch, at, shape, 0))
    corner = task.x + offset(at._replace(rows=top, columns=left), job.x)
    source: Any = select(in_place, corner, task.scratch)
    cells = choose(in_place, job.x, job.staged)
    down: Any = Taps(rows.taps, cells.rows)
    steps = cells._replace(rows=cells.rows * rows.stride)

    by_column, column_results = job.column_offset > 0, task.scratch + job.column_offset
    with when(by_column):
        wide = shape._replace(columns=width)
        block = Copy(wide, source, steps, column_results, job.column_strides)
        call_routine(job.fold, Fold(block, down, Taps(1, 0), 1))
    source = select(by_column, column_results, source)
    steps = choose(by_column, job.column_strides, steps)
    down = down._replace(cells=select(by_column, 1, down.cells))

    waits, in_out = job.result_offset > 0, task.out + offset(at, job.result_strides)
    result: Any = select(waits, task.scratch + job.result_offset, in_out)
    across = Taps(columns.taps, steps.columns)
    steps = steps._replace(columns=steps.columns * columns.stride)
    block = Copy(shape, source, steps, result, job.result_strides)
    call_routine(job.fold, Fold(block, down, across, rows.taps * columns.taps))
    with when(waits):
        call_routine(job.finish, Finish(job.finishing, result, task.out, at, shape))
