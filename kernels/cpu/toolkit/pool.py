"""The maximum or average of each window of a block."""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import Cell, Value, branches, constant, loop, minimum, select, shuffle, splat, when
from ...rules.axes import Axes, offset
from ...rules.formats import stored_type
from ...rules.reductions import Levels, fold_window
from ..engine.blocks import Grid
from ..engine.compiler import traced_routine
from ..engine.copy import Copy, arranged, load_every, swap_if, walk
from ..engine.finish import finish
from ..engine.launch import task_routine
from ..engine.memory import store
from ..engine.records import call_routine, load_record
from ..engine.stage import stage
from .channelwise import choose, fold_lanes, locate_axes

ABREAST = 4
_Place = tuple[Value, Value]  # the addresses of a window and of its result


class WindowSide(NamedTuple):
    cells: int
    step: int  # in bytes


class WindowFold(NamedTuple):
    block: Copy  # from each window's first cell to its result
    down: WindowSide
    across: WindowSide
    divisor: int  # of a sum


class PoolAxis(NamedTuple):
    """How the window moves along one axis."""

    size: int
    taps: int
    stride: int
    before: int


class PoolJob(NamedTuple):
    grid: Grid  # groups are channels
    rows: PoolAxis
    columns: PoolAxis
    x: Axes
    reads_x: int  # whether windows clear of the padding can be folded where they lie
    staging: Address
    staged: Axes
    fold_down: Routine  # 0 if `fold_across` takes whole windows
    columns_at: int  # where in scratch each column's result waits for `fold_across`
    column_strides: Axes
    fold_across: Routine
    results_at: int  # where in scratch the results wait for `finish`
    result_strides: Axes
    finishing: Address  # 0 if the results are made in `out`


def _joined(parts: list[Value]) -> Value:
    """Values of one type, end to end."""
    if not parts[0].is_vector:
        parts = [shuffle(twice, twice, [0]) for twice in (splat(part, 2) for part in parts)]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(first, second, range(2 * first.lanes)) for first, second in pairs]
    return parts[0]


@traced_routine(WindowFold)
def fold(job: Any, form: str, levels: Levels, step: int, group: int) -> None:
    """target = the fold of source[down, across], with the target's fastest axis in the lanes.

    Along that axis, vectors take every `step`th `group` of values: a pixel with few channels.
    """
    block, size = job.block, int(form[2:])
    shape, source, target = block.shape, block.source_strides, block.target_strides
    if group > 1:  # a row's pixels and their channels become one axis
        shape = shape._replace(channels=constant(1), columns=shape.columns * group)
        source = source._replace(columns=source.channels * step)
        target = target._replace(columns=target.channels)

    def windows(places: list[_Place], lanes: int, count: Value | None) -> None:
        """A fold is one chain, so several vectors go through it side by side."""

        def read(row: Value, column: Value) -> Value:
            tap = column * job.across.step + row * job.down.step
            every = step if lanes > 1 else 1
            parts = [load_every(every, at + tap, form, lanes, count, group) for at, _ in places]
            return _joined(parts)

        result = Cell(fold_window(read, job.down.cells, job.across.cells, form, levels))
        if levels:
            with when(job.divisor > 1):
                result.value /= job.divisor.cast("sitofp", stored_type(form))
        kept = constant(lanes - lanes % group) if count is None and lanes % group else count
        for n, (_, to) in enumerate(places):
            store(to, shuffle(result.value, result.value, range(n * lanes, (n + 1) * lanes)), kept)

    def sweep(lanes: int) -> None:
        """Abreast along each line while that lasts, then the ends of several lines abreast."""
        used = lanes - lanes % group
        whole = inner.length - inner.length % (ABREAST * used)
        for corner in walk(outer, block.source, block.target):
            for first in loop(0, lines.length, ABREAST):
                stop = minimum(first + ABREAST, lines.length)
                for line in loop(first, select(whole > 0, stop, 0)):
                    start = _along(corner, lines, line)
                    for i in loop(0, whole, ABREAST * used):
                        places = [_along(start, inner, i + n * used) for n in range(ABREAST)]
                        windows(places, lanes, None)
                ends = [_along(corner, lines, minimum(first + n, stop - 1)) for n in range(ABREAST)]
                for i in loop(whole, inner.length, used):
                    count = minimum(inner.length - i, used) if lanes > 1 else None
                    windows([_along(end, inner, i) for end in ends], lanes, count)

    *outer, lines, inner = arranged(shape, source, target)
    for n in (1, 0):  # merging axes leaves some of length 1
        outer[n], lines = swap_if(lines.length.equals(1), outer[n], lines)
    fits = inner.target.equals(size) & inner.source.equals(step * size)
    for is_vector in branches(fits) if group == 1 else [True]:
        sweep(fold_lanes(size) if is_vector else 1)


def _along(place: _Place, axis: Any, cells: Value) -> _Place:
    return place[0] + cells * axis.source, place[1] + cells * axis.target


def _reach(axis: Any, first: Value, outputs: Value) -> tuple[Value, Value, Value]:
    """The first cell that some outputs read, how many they span, and whether all are in `x`."""
    start = first * axis.stride - axis.before
    cells = (outputs - 1) * axis.stride + axis.taps
    return start, cells, (start >= 0) & (start + cells <= axis.size)


@task_routine("x", "out")
def pool(task: Any) -> None:
    job = load_record(task.details, PoolJob)
    rows, columns = job.rows, job.columns
    at, shape = locate_axes(job.grid, task.number)
    top, _, rows_inside = _reach(rows, at.rows, shape.rows)
    left, width, columns_inside = _reach(columns, at.columns, shape.columns)

    in_place = (job.reads_x > 0) & rows_inside & columns_inside
    with when(~in_place):
        stage(job.staging, task.x, task.scratch, at, shape)
    corner = task.x + offset(at._replace(rows=top, columns=left), job.x)
    source, cells = select(in_place, corner, task.scratch), choose(in_place, job.x, job.staged)
    steps, down = cells._replace(rows=cells.rows * rows.stride), WindowSide(rows.taps, cells.rows)

    has_two_passes, by_column = job.fold_down.differs(0), task.scratch + job.columns_at
    with when(has_two_passes):
        block = Copy(shape._replace(columns=width), source, steps, by_column, job.column_strides)
        call_routine(job.fold_down, WindowFold(block, down, WindowSide(1, 0), divisor=1))
    source = select(has_two_passes, by_column, source)
    steps = choose(has_two_passes, job.column_strides, steps)
    down = down._replace(cells=select(has_two_passes, 1, down.cells))

    is_finished, in_out = job.finishing.differs(0), task.out + offset(at, job.result_strides)
    results = select(is_finished, task.scratch + job.results_at, in_out)
    across = WindowSide(columns.taps, steps.columns)
    steps = steps._replace(columns=steps.columns * columns.stride)
    block = Copy(shape, source, steps, results, job.result_strides)
    call_routine(job.fold_across, WindowFold(block, down, across, rows.taps * columns.taps))
    with when(is_finished):
        finish(job.finishing, results, task.out, at, shape)
