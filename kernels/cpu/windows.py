"""Depthwise sums, one window at a time, with a channel in each lane.

A window stops at the image's edge, so zero padding costs nothing however much of it there is.
"""

from typing import Any, NamedTuple

from ..trace import FLOATS, Cell, Value, branches, constant, fma, loop, maximum, minimum, when
from . import target
from .ahead import Ahead, advance, start_streams
from .blocks import Grid, locate
from .compiler import traced_routine
from .copy import Axes, Copy, offset
from .finish import Finish
from .launch import Task
from .memory import load, opaque, store
from .pack import first_panel
from .records import call_routine, load_record


class Window(NamedTuple):
    """One output's taps along an axis, without those in zero padding."""

    first: int
    stop: int
    cut: int  # the first tap of the partial sum that holds `first`
    cells: int  # the address of the offset in x of tap 0


class Axis(NamedTuple):
    windows: int  # the address of one for each output
    taps: int
    tap_step: int  # bytes between two taps' offsets


class Windows(NamedTuple):
    grid: Grid
    rows: Axis
    columns: Axis
    partial_columns: int
    x_shape: Axes
    x: Axes
    convert: int  # the copy that stages a block's whole planes; 0 if x is read in place
    staged: Axes
    sums_at: int  # in scratch; -1 if the sums are made in the output itself
    sums: Axes
    finish: int
    finishing: int
    ahead: Ahead
    streams_at: int


@traced_routine(Task)
def windows(task: Any, size: int, width: int) -> None:
    """Sums `width` vectors of channels side by side."""
    job = load_record(task.details, Windows)
    real, lanes, row_bytes = FLOATS[size], target.lanes(size), width * target.VECTOR_BYTES
    at, block = locate(job.grid, task.number)
    start, shape = Axes(*at[1:]), Axes(*block[1:])
    bias_offset = job.rows.taps * job.columns.taps * row_bytes
    is_finite = load_record(task.weights, int).equals(0)

    def vectors(address: Value, count: Value | None = None) -> list[Value]:
        return [
            load(address + i * size, real, lanes, None if count is None else count - i)
            for i in range(0, width * lanes, lanes)
        ]

    def zeros() -> list[Cell]:
        return [Cell(constant(0, real, lanes)) for _ in range(width)]

    def add_products(sums: list[Cell], xs: list[Any], weights: Value) -> None:
        for total, x, weight in zip(sums, xs, vectors(weights), strict=True):
            total.value = fma(weight, x, total.value)

    def window(x: Value, panel: Value, rows: Any, columns: Any, count: Value | None) -> list[Cell]:
        totals = zeros()
        for cut in loop(columns.cut, columns.stop, job.partial_columns):
            partials = zeros()
            end = minimum(cut + job.partial_columns, columns.stop)
            for v in loop(maximum(cut, columns.first), end):
                column = opaque(x + load_record(columns.cells + v * job.columns.tap_step, int))
                for u in loop(rows.first, rows.stop):
                    cell = column + load_record(rows.cells + u * job.rows.tap_step, int)
                    weights = panel + (u * job.columns.taps + v) * row_bytes
                    add_products(partials, vectors(cell, count), weights)
            for total, partial in zip(totals, partials, strict=True):
                total.value += partial.value
        with when(~is_finite):  # zero times such a weight is NaN
            for tap in loop(0, job.rows.taps * job.columns.taps):
                u, v = tap // job.columns.taps, tap % job.columns.taps
                is_read = (u >= rows.first) & (u < rows.stop)
                with when(~(is_read & (v >= columns.first) & (v < columns.stop))):
                    add_products(totals, [0] * width, panel + tap * row_bytes)
        return totals

    planes, sums = Cell(task.x + offset(start[:2], job.x[:2])), Cell(task.scratch + job.sums_at)
    with when(job.convert.differs(0)):
        whole = Axes(*shape[:2], *job.x_shape[2:])
        call_routine(job.convert, Copy(whole, planes.value, job.x, task.scratch, job.staged))
        planes.value = task.scratch
    with when(job.sums_at < 0):
        sums.value = task.out + offset(start, job.sums)

    def sum_window(image: Value, row: Value, column: Value, channel: Value) -> None:
        rows = load_record(job.rows.windows, Window, start.rows + row)
        columns = load_record(job.columns.windows, Window, start.columns + column)
        x = planes.value + image * job.staged.images + channel * size
        number = (start.channels + channel) // (width * lanes)
        panel = first_panel(task.weights) + number * (bias_offset + row_bytes)
        out = sums.value + offset((image, 0, row, column), job.sums) + channel * size
        left = block.groups - channel
        for is_whole in branches(left >= width * lanes):
            totals = window(x, panel, rows, columns, None if is_whole else left)
            for i, bias in enumerate(vectors(panel + bias_offset)):
                count = None if is_whole else left - i * lanes
                store(out + i * lanes * size, totals[i].value + bias, count)

    streams = task.scratch + job.streams_at
    start_streams(job.ahead, job.grid, task, at, streams)
    for image in loop(0, shape.images):
        for row in loop(0, shape.rows):
            for column in loop(0, shape.columns):
                for channel in loop(0, shape.channels, width * lanes):
                    advance(streams, job.ahead.streams)
                    sum_window(image, row, column, channel)
    call_routine(job.finish, Finish(job.finishing, sums.value, task.out, start, shape))
