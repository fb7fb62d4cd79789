"""The maximum or average of each window of a block."""

from typing import Any, NamedTuple

from ...ir.trace import Cell, Value, branches, constant, loop, minimum, select, shuffle, splat, when
from ...rules.axes import Axes, offset
from ...rules.formats import stored_type
from ...rules.reductions import fold_window
from ..engine.blocks import Grid
from ..engine.compiler import traced_routine
from ..engine.copy import Copy, arranged, load_every, swap_if, walk
from ..engine.finish import Finish
from ..engine.interrupts import checkpoint
from ..engine.launch import task_routine
from ..engine.memory import store
from ..engine.records import call_routine, load_record
from ..engine.stage import Stage
from .channelwise import choose, fold_lanes, locate_axes

_ABREAST = 4
_Place = tuple[Value, Value]  # the addresses of a window and of its result


class Taps(NamedTuple):
    cells: int
    step: int  # in bytes


class Fold(NamedTuple):
    block: Copy  # from each window's first cell to its result
    down: Taps
    across: Taps
    divisor: int  # of a sum
    watch: int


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
    fold_down: int
    fold_across: int
    by_pixel: int  # whether `fold_across` takes a row's columns and channels as one axis
    column_offset: int  # where in scratch each column's result waits; 0 to fold in one pass
    column_strides: Axes
    result_offset: int  # where in scratch results wait for `finish`; 0 if they are made in `out`
    result_strides: Axes
    finish: int
    finishing: int


def _joined(parts: list[Value]) -> Value:
    """Values of one type, end to end."""
    if not parts[0].is_vector:
        parts = [shuffle(twice, twice, [0]) for twice in (splat(part, 2) for part in parts)]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(first, second, range(2 * first.lanes)) for first, second in pairs]
    return parts[0]


@traced_routine(Fold)
def fold(job: Any, form: str, averages: bool, step: int, group: int, is_slow: bool) -> None:
    """target = the fold of source[down, across], with the target's fastest axis in the lanes.

    Along that axis, vectors take every `step`th `group` of values: a pixel with few channels.
    Only a slow fold has checkpoints, which cost a small window up to a third of its time.
    """
    block, size = job.block, int(form[2:])

    def windows(places: list[_Place], lanes: int, count: Value | None) -> None:
        """A fold is one chain, so several vectors go through it side by side."""

        def read(row: Value, column: Value) -> Value:
            tap = column * job.across.step + row * job.down.step
            every = step if lanes > 1 else 1
            parts = [load_every(every, at + tap, form, lanes, count, group) for at, _ in places]
            return _joined(parts)

        result = Cell(fold_window(read, job.down.cells, job.across.cells, form, averages))
        if averages:
            with when(job.divisor > 1):
                result.value /= job.divisor.cast("sitofp", stored_type(form))
        kept = constant(lanes - lanes % group) if count is None and lanes % group else count
        for n, (_, to) in enumerate(places):
            store(to, shuffle(result.value, result.value, range(n * lanes, (n + 1) * lanes)), kept)

    def sweep(lanes: int) -> None:
        """Abreast along each line while that lasts, then the ends of several lines abreast."""
        used = lanes - lanes % group
        whole = inner.length - inner.length % (_ABREAST * used)
        for corner in walk(outer, block.source, block.target):
            for first in loop(0, lines.length, _ABREAST):
                if is_slow:
                    checkpoint(job.watch)
                stop = minimum(first + _ABREAST, lines.length)
                for line in loop(first, select(whole > 0, stop, 0)):
                    start = _along(corner, lines, line)
                    for i in loop(0, whole, _ABREAST * used):
                        places = [_along(start, inner, i + n * used) for n in range(_ABREAST)]
                        windows(places, lanes, None)
                ends = [
                    _along(corner, lines, minimum(first + n, stop - 1)) for n in range(_ABREAST)
                ]
                for i in loop(whole, inner.length, used):
                    count = minimum(inner.length - i, used) if lanes > 1 else None
                    windows([_along(end, inner, i) for end in ends], lanes, count)

    *outer, lines, inner = arranged(block.shape, block.source_strides, block.target_strides)
    for n in (1, 0):  # merging axes leaves some of length 1
        outer[n], lines = swap_if(lines.length.equals(1), outer[n], lines)
    fits = inner.target.equals(size) & inner.source.equals(step * size)
    for is_vector in branches(fits) if group == 1 else [True]:
        sweep(fold_lanes(size) if is_vector else 1)


def _along(place: _Place, axis: Any, cells: Value) -> _Place:
    return place[0] + cells * axis.source, place[1] + cells * axis.target


def _reach(motion: Any, first: Value, outputs: Value) -> tuple[Value, Value, Value]:
    """The first cell that some outputs read, how many they span, and whether all are in `x`."""
    start = first * motion.stride - motion.before
    cells = (outputs - 1) * motion.stride + motion.taps
    return start, cells, (start >= 0) & (start + cells <= motion.size)


@task_routine("x", "out")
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
        call_routine(job.fold_down, Fold(block, down, Taps(1, 0), 1, task.watch))
    source = select(by_column, column_results, source)
    steps = choose(by_column, job.column_strides, steps)
    down = down._replace(cells=select(by_column, 1, down.cells))

    waits, in_out = job.result_offset > 0, task.out + offset(at, job.result_strides)
    result: Any = select(waits, task.scratch + job.result_offset, in_out)
    across = Taps(columns.taps, steps.columns)
    steps = steps._replace(columns=steps.columns * columns.stride)
    by_pixel, strides = job.by_pixel > 0, job.result_strides
    block = Copy(
        choose(by_pixel, shape._replace(channels=1, columns=shape.channels * shape.columns), shape),
        source,
        choose(by_pixel, steps._replace(columns=steps.channels * columns.stride), steps),
        result,
        choose(by_pixel, strides._replace(columns=strides.channels), strides),
    )
    call_routine(job.fold_across, Fold(block, down, across, rows.taps * columns.taps, task.watch))
    with when(waits):
        call_routine(job.finish, Finish(job.finishing, result, task.out, at, shape))
