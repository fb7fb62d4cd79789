"""Depthwise sums, with a channel in each lane, whose windows stop at the image's edge.

Zero padding then costs nothing, however much of it there is.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...ir.trace import (
    FLOATS,
    Cell,
    Operand,
    Value,
    branches,
    constant,
    fma,
    loop,
    minimum,
    select,
    when,
)
from ...rules.axes import Axes, offset
from ..engine import target
from ..engine.blocks import Grid, locate, tile_starts
from ..engine.copy import Copy
from ..engine.finish import Finish
from ..engine.interrupts import checkpoint
from ..engine.launch import task_routine
from ..engine.memory import load, opaque, store
from ..engine.pack import first_panel
from ..engine.prefetch import Ahead, advance, start_streams
from ..engine.records import call_routine, load_record
from ..engine.target import VECTOR_BYTES

RUNS = 4, 6, 8  # the lengths that are compiled


class Window(NamedTuple):
    """One output's taps along an axis, without those in zero padding."""

    first: int  # may lie past the kernel's end,
    stop: int  # and this before its start
    cells: int  # the address of the offset in x of tap 0


class Axis(NamedTuple):
    windows: int  # the address of one for each output
    taps: int
    tap_step: int  # bytes between two taps' offsets


class Windows(NamedTuple):
    grid: Grid
    rows: Axis
    columns: Axis
    run: int  # outputs of a large kernel that share columns of x
    spacing: int  # between them
    shift: int  # kernel columns from one to the next
    masks: int  # the address of a vector of ones for each kernel column, between vectors of zeros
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


class _Block:
    """A block's arrays, taken `width` vectors of channels at a time."""

    def __init__(self, task: Any, size: int, width: int) -> None:
        self.job = job = load_record(task.details, Windows)
        self.task, self.size, self.width, self.lanes = task, size, width, target.lanes(size)
        self.at, extent = locate(job.grid, task.number)
        self.start: Any = Axes(*self.at[1:])
        self.shape: Any = Axes(*extent[1:])
        self.planes = task.x + offset(self.start[:2], job.x[:2])
        self.staged = select(job.convert.differs(0), task.scratch, self.planes)
        in_out = task.out + offset(self.start, job.sums)
        self.sums = select(job.sums_at < 0, in_out, task.scratch + job.sums_at)
        self.streams = task.scratch + job.streams_at

    def channels(self) -> Iterator[tuple[Value, Value]]:
        """(the first channel, how many are left)"""
        for channel in loop(0, self.shape.channels, self.width * self.lanes):
            yield channel, self.shape.channels - channel

    def rows(self) -> Iterator[tuple[Value, Value, Any]]:
        for image in loop(0, self.shape.images):
            for row in loop(0, self.shape.rows):
                yield image, row, load_record(self.job.rows.windows, Window, self.start.rows + row)

    def columns(self, column: Value) -> Any:
        return load_record(self.job.columns.windows, Window, self.start.columns + column)

    def x_column(self, image: Value, channel: Value, columns: Any, v: Value) -> Value:
        cell = load_record(columns.cells + v * self.job.columns.tap_step, int)
        return opaque(self.staged + image * self.job.staged.images + channel * self.size + cell)

    def x_row(self, rows: Any, u: Value) -> Value:
        return load_record(rows.cells + u * self.job.rows.tap_step, int)

    def weight_column(self, channel: Value, v: Operand) -> Value:
        panel = (self.start.channels + channel) // (self.width * self.lanes)
        row = panel * (self.job.rows.taps * self.job.columns.taps + 1) + v
        return opaque(first_panel(self.task.weights) + row * self.width * VECTOR_BYTES)

    def weight_row(self, u: Value) -> Value:
        return u * self.job.columns.taps * self.width * VECTOR_BYTES

    def sum(self, image: Value, channel: Value, row: Value, column: Value) -> Value:
        return self.sums + offset((image, 0, row, column), self.job.sums) + channel * self.size

    def zeros(self, count: int) -> list[Cell]:
        return [Cell(constant(0, FLOATS[self.size], self.lanes)) for _ in range(count)]

    def vectors(self, address: Value, count: Value | None = None) -> list[Value]:
        real, lanes = FLOATS[self.size], self.lanes
        return [
            load(address + i * self.size, real, lanes, None if count is None else count - i)
            for i in range(0, self.width * lanes, lanes)
        ]

    def add(
        self, address: Value, totals: list[Value], terms: list[Value], count: Value | None
    ) -> None:
        """Store the sums of `totals` and `terms`."""
        for i, (total, term) in enumerate(zip(totals, terms, strict=True)):
            left = None if count is None else count - i * self.lanes
            store(address + i * VECTOR_BYTES, total + term, left)

    def bias(self, channel: Value) -> list[Value]:
        return self.vectors(self.weight_column(channel, 0) + self.weight_row(self.job.rows.taps))


def _one_by_one(b: _Block) -> None:
    """A small kernel's window is one chain, so several vectors of channels go side by side."""
    for image, row, rows in b.rows():
        checkpoint(b.task.watch)
        for column in loop(0, b.shape.columns):
            columns = b.columns(column)
            for channel, left in b.channels():
                advance(b.streams, b.job.ahead.streams)
                kernel = b.weight_column(channel, 0)
                for is_whole in branches(left >= b.width * b.lanes):
                    totals, count = b.zeros(b.width), None if is_whole else left
                    for v in loop(columns.first, columns.stop):
                        x, weights = (
                            b.x_column(image, channel, columns, v),
                            kernel + v * b.width * VECTOR_BYTES,
                        )
                        for u in loop(rows.first, rows.stop):
                            xs = b.vectors(x + b.x_row(rows, u), count)
                            ws = b.vectors(weights + b.weight_row(u))
                            for total, value, weight in zip(totals, xs, ws, strict=True):
                                total.value = fma(value, weight, total.value)
                    out = b.sum(image, channel, row, column)
                    b.add(out, [total.value for total in totals], b.bias(channel), count)


def _sharing_columns(b: _Block) -> None:
    """A large kernel's partial sums are columns, and one column of x serves a run of outputs.

    Under the `i`th output of a run lies the kernel's column `i * shift` to the left. Where that is
    outside the kernel, the weights read are others or a margin, and a mask drops the partial sum.
    """
    job = b.job

    def run(
        image: Value,
        channel: Value,
        row: Value,
        rows: Any,
        column: Value,
        outputs: Value,
        length: int,
    ) -> None:
        left, columns, totals = b.shape.channels - channel, b.columns(column), b.zeros(length)
        stop = b.columns(column + (outputs - 1) * job.spacing).stop + (outputs - 1) * job.shift
        kernel = b.weight_column(channel, 0)
        lags = [opaque(minimum(outputs - 1, i) * job.shift * -VECTOR_BYTES) for i in range(length)]
        for v in loop(columns.first, stop):
            x, partials = b.x_column(image, channel, columns, v), b.zeros(length)
            for u in loop(rows.first, rows.stop):
                (value,) = b.vectors(x + b.x_row(rows, u), left)
                weights = opaque(kernel + v * VECTOR_BYTES + b.weight_row(u))
                for partial, lag in zip(partials, lags, strict=True):
                    partial.value = fma(value, b.vectors(weights + lag)[0], partial.value)
            masks = opaque(job.masks + v * VECTOR_BYTES)
            for total, partial, lag in zip(totals, partials, lags, strict=True):
                (mask,) = b.vectors(masks + lag)
                total.value += (partial.value.bits() & mask.bits()).as_float()
        for i, total in enumerate(totals):
            with when(outputs > i):
                out = b.sum(image, channel, row, column + i * job.spacing)
                b.add(out, [total.value], b.bias(channel), left)

    for channel, _ in b.channels():
        for image, row, rows in b.rows():
            for column in tile_starts(constant(0), b.shape.columns, job.spacing, job.run):
                advance(b.streams, job.ahead.streams)
                checkpoint(b.task.watch)
                outputs = minimum((b.shape.columns - column - 1) // job.spacing + 1, job.run)
                for shorter, length in itertools.pairwise([0, *RUNS]):
                    with when((outputs > shorter) & (outputs <= length)):
                        run(image, channel, row, rows, column, outputs, length)


def _add_padding(b: _Block) -> None:
    """Add the terms that were left out. They are NaN where a weight is not finite."""
    for image, row, rows in b.rows():
        for column in loop(0, b.shape.columns):
            columns = b.columns(column)
            for channel, left in b.channels():
                for u in loop(0, b.job.rows.taps):
                    checkpoint(b.task.watch)
                    for v in loop(0, b.job.columns.taps):
                        is_read = (u >= rows.first) & (u < rows.stop)
                        with when(~(is_read & (v >= columns.first) & (v < columns.stop))):
                            out = b.sum(image, channel, row, column)
                            weights = b.vectors(b.weight_column(channel, v) + b.weight_row(u))
                            b.add(out, b.vectors(out, left), [w * 0 for w in weights], left)


@task_routine("x", "weights", "out")
def windows(task: Any, size: int, width: int, is_large: bool) -> None:
    b = _Block(task, size, width)
    job = b.job
    with when(job.convert.differs(0)):
        whole = Axes(*b.shape[:2], *job.x_shape[2:])
        call_routine(job.convert, Copy(whole, b.planes, job.x, b.staged, job.staged))
    start_streams(job.ahead, job.grid, task, b.at, b.streams)
    (_sharing_columns if is_large else _one_by_one)(b)
    with when(load_record(task.weights, int).differs(0)):
        _add_padding(b)
    call_routine(job.finish, Finish(job.finishing, b.sums, task.out, b.start, b.shape))
