"""Settle the outputs that an FFT left pending, by the direct sum in its defined order.

That order is a partial sum for each kernel column. Each method here gives the same bits.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from ...ir.layout import Address, Routine, size_of
from ...ir.trace import (
    FLOATS,
    I64,
    Cell,
    Value,
    branches,
    constant,
    fma,
    loop,
    maximum,
    minimum,
    select,
    shuffle,
    when,
)
from ...rules.summation import HUGE
from ..engine import target
from ..engine.compiler import traced_routine
from ..engine.interrupts import checkpoint
from ..engine.memory import any_lane, broadcast, count_lanes, load, opaque, store
from ..engine.records import call_routine, load_record, store_record
from ..engine.tiles import COLUMN_ROWS, Operands, Site, Sweep

PENDING = -1  # the bits of a sum that is still to be made
_FIELD = 21  # bits for each of a window's counts: not zero, huge, NaN
LARGEST_AREA = (1 << _FIELD) - 1
_VECTORS = 2  # of kernel columns that one pixel's sum works on at once
_PIXELS = target.REGISTERS // 4  # that share each load of weights


class Unsettled(NamedTuple):
    x: Address
    x_channel: int  # pitches in bytes
    x_row: int
    inputs: int
    weights: Address  # [channel][row][column], then the bias
    height: int
    width: int
    sums: Address
    sums_row: int
    rows: int
    columns: int
    pending: int  # how many sums hold PENDING
    x_is_ordinary: int  # with nothing huge, and no NaN
    weights_are_ordinary: int
    work: Address  # see `work_bytes`
    tile: Routine  # a column tile for the kernel's height
    one_tap: Address  # a tap with no offsets
    watch: Address


class _Pixel(NamedTuple):
    row: int
    column: int


def work_bytes(rows: int, columns: int, width: int, size: int) -> int:
    """Room for whichever method runs."""
    lanes = target.lanes(size)
    counts = 2 * 8 * (columns + width + 2 * lanes)
    partial_sums = rows * (width + lanes) * size
    # Tiles leave at most a quarter of their outputs pending, and a site takes less than those.
    lists = (rows + COLUMN_ROWS) * (columns + lanes) // 4 * size_of(_Pixel)
    return max(counts, partial_sums, lists)


class _Block:
    def __init__(self, job: Any, size: int) -> None:
        self.job, self.size, self.real, self.lanes = job, size, FLOATS[size], target.lanes(size)
        self.area = job.height * job.width
        self.bias = job.weights + job.inputs * self.area * size
        self.x_rows, self.x_columns = job.rows + job.height - 1, job.columns + job.width - 1
        self.zero = constant(0, self.real, self.lanes)

    def x(self, channel: Any, row: Value, column: Value) -> Value:
        job = self.job
        return job.x + channel * job.x_channel + row * job.x_row + column * self.size

    def weight(self, channel: Value, u: Any, v: Any) -> Value:
        return self.job.weights + (channel * self.area + u * self.job.width + v) * self.size

    def sum(self, row: Any, column: Any) -> Value:
        return self.job.sums + row * self.job.sums_row + column * self.size

    def vector(self, address: Value, count: Value | None = None) -> Value:
        return load(address, self.real, self.lanes, count)

    def pending(self, row: Value, column: Value) -> Value:
        return self.vector(self.sum(row, column), self.job.columns - column).bits().equals(PENDING)

    def within_kernel(self, partials: Value, v: Value) -> Value:
        """Partial sums from kernel column `v` on, with zeros in the lanes past the last."""
        numbers = Value(ir.VectorType(I64, self.lanes)([I64(lane) for lane in range(self.lanes)]))
        return select(numbers < self.job.width - v, partials, self.zero)

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        for row in loop(0, self.job.rows):
            for column in loop(0, self.job.columns, self.lanes):
                yield row, column


def _by_window(b: _Block) -> Value:
    """Settle the windows of zeros and those with a NaN, unsettle those with a huge value.

    Returns how many sums are then pending.
    """
    job, lanes, pending = b.job, b.lanes, Cell(constant(0))
    columns, running = job.work, job.work + 8 * (b.x_columns + lanes)

    def slide(row: Value, sign: int) -> None:
        for column in loop(0, b.x_columns, lanes):
            counts = Cell(constant(0, I64, lanes))
            for channel in loop(0, job.inputs):
                values = b.vector(b.x(channel, row, column))
                kinds = ~values.equals(0), abs(values) >= HUGE, ~values.equals(values)
                for field, kind in enumerate(kinds):
                    counts.value |= kind.cast("zext", I64) << field * _FIELD
            store(
                columns + 8 * column, load(columns + 8 * column, I64, lanes) + counts.value * sign
            )

    for column in loop(0, b.x_columns, lanes):
        store(columns + 8 * column, constant(0, I64, lanes))
    for row in loop(1 - job.height, job.rows):
        checkpoint(job.watch)
        slide(row + job.height - 1, 1)
        with when(row >= 0):
            total = Cell(constant(0))
            for column in loop(0, b.x_columns + 1):
                store(running + 8 * column, total.value)
                total.value += load(columns + 8 * column, I64)
            for column in loop(0, job.columns, lanes):
                low, high = (load(running + 8 * (column + i), I64, lanes) for i in (0, job.width))
                sums, counts = b.vector(b.sum(row, column)), high - low
                sums = select(counts >= 1 << _FIELD, sums.bits().like(PENDING).as_float(), sums)
                sums = select(counts >= 1 << 2 * _FIELD, math.nan, sums)
                sums = select(counts.equals(0), broadcast(b.bias, b.real, lanes) + 0, sums)
                store(b.sum(row, column), sums)
                pending.value += count_lanes(b.pending(row, column))
            slide(row, -1)
    return pending.value


def _nonzeros(b: _Block) -> Value:
    count = Cell(constant(0))
    for channel in loop(0, b.job.inputs):
        for row in loop(0, b.x_rows):
            for column in loop(0, b.x_columns, b.lanes):
                values = b.vector(b.x(channel, row, column), b.x_columns - column)
                count.value += count_lanes(~values.equals(0))
    return count.value


def _by_scattering(b: _Block) -> None:
    """Make every sum from the inputs that are not zero, one input column at a time."""
    job, lanes, size = b.job, b.lanes, b.size
    pitch = (job.width + lanes - 1 & -lanes) * size  # the partial sums, [output row][kernel column]

    def spread(channel: Value, row: Value, value: Value, end: Cell) -> None:
        for i in loop(maximum(row - job.height + 1, 0), minimum(row + 1, job.rows)):
            for v in loop(0, job.width, lanes):
                at = job.work + i * pitch + v * size
                weights = b.vector(b.weight(channel, row - i, v), job.width - v)
                store(at, fma(weights, value, b.vector(at)))
        end.value = minimum(row + 1, job.rows)

    def flush(column: Value, start: Value, stop: Value) -> None:
        for i in loop(start, stop):
            for v in loop(0, job.width, lanes):
                at, first = job.work + i * pitch + v * size, column - v - (lanes - 1)
                partial = b.vector(at)
                store(at, b.zero)
                # Sums have a vector's room on either side.
                with when((first > -lanes) & (first < job.columns)):
                    partial = b.within_kernel(partial, v)
                    turned = shuffle(partial, partial, range(lanes - 1, -1, -1))
                    store(b.sum(i, first), b.vector(b.sum(i, first)) + turned)

    for row, column in b.vectors():
        store(b.sum(row, column), b.zero)
    for at in loop(job.work, job.work + job.rows * pitch, lanes * size):
        store(at, b.zero)
    for channel in loop(0, job.inputs):
        for column in loop(0, b.x_columns):
            checkpoint(job.watch)
            start, end = Cell(constant(0)), Cell(constant(0))
            for row in loop(0, b.x_rows + 1):
                value = load(b.x(channel, minimum(row, b.x_rows - 1), column), b.real)
                is_end = row.equals(b.x_rows)
                with when(is_end | ~value.equals(0)):
                    top = select(is_end, job.rows, maximum(row - job.height + 1, 0))
                    with when(top >= end.value):  # no later input reaches those rows
                        flush(column, start.value, end.value)
                        start.value = top
                    with when(~is_end):
                        spread(channel, row, value, end)
    for row, column in b.vectors():
        store(b.sum(row, column), b.vector(b.sum(row, column)) + broadcast(b.bias, b.real, lanes))


def _by_tile(b: _Block) -> None:
    """Sum the column tiles with so many pending that all their outputs cost less than those."""
    job, count = b.job, Cell(constant(0))
    for top in loop(0, job.rows, COLUMN_ROWS):
        for column in loop(0, job.columns, b.lanes):
            pending = Cell(constant(0))
            for row in loop(top, minimum(top + COLUMN_ROWS, job.rows)):
                pending.value += count_lanes(b.pending(row, column))
            with when(pending.value * 4 > COLUMN_ROWS * b.lanes):
                site = Site(b.x(0, top, column), 0, b.sum(top, column), b.lanes, job.rows - top)
                store_record(job.work, site, count.value)
                count.value += 1
    none = Operands(0, 0, 0)
    for channel in loop(0, select(count.value > 0, job.inputs, 0)):
        for v in loop(0, job.width):
            checkpoint(job.watch, is_rare=True)
            sweep = Sweep(
                start=Operands(channel * job.x_channel + v * b.size, b.weight(channel, 0, v), 0),
                bias=b.bias,
                sites=job.work,
                site_count=count.value,
                taps=job.one_tap,
                tap_count=1,
                is_first=(channel + v).equals(0),
                is_last=(channel + v).equals(job.inputs + job.width - 2),
                channels=1,
                groups=1,
                group_step=none,
                line_step=Operands(job.x_row, job.width * b.size, job.sums_row),
                depth=job.height,
            )
            call_routine(job.tile, sweep)


def _add_columns(b: _Block, pixels: list[Any], channel: Value, v: Value) -> None:
    """Add to some outputs their partial sums from kernel column `v` on, one in each lane."""
    job, steps = b.job, range(0, _VECTORS * b.lanes, b.lanes)
    partials = [[Cell(b.zero) for _ in steps] for _ in pixels]
    windows = [opaque(b.x(channel, row, column + v)) for row, column in pixels]
    for u in loop(0, job.height):
        weights = [b.vector(b.weight(channel, u, v + step)) for step in steps]
        for window, own in zip(windows, partials, strict=True):
            for step, weight, partial in zip(steps, weights, own, strict=True):
                x = b.vector(window + u * job.x_row + step * b.size)
                partial.value = fma(x, weight, partial.value)
    totals = [load(b.sum(*pixel), b.real) for pixel in pixels]
    for pixel, total, own in zip(pixels, totals, partials, strict=True):
        for step, partial in zip(steps, own, strict=True):
            kept = b.within_kernel(partial.value, v + step)
            for lane in range(b.lanes):
                total += kept[lane]
        store(b.sum(*pixel), total)


def _by_pixel(b: _Block) -> None:
    """Sum each pending output alone. All take a few kernel columns while those are in cache."""
    job, count = b.job, Cell(constant(0))
    for row, first in b.vectors():
        with when(any_lane(b.pending(row, first))):
            for column in loop(first, minimum(first + b.lanes, job.columns)):
                with when(load(b.sum(row, column), b.real).bits().equals(PENDING)):
                    store(b.sum(row, column), b.zero[0])
                    store_record(job.work, _Pixel(row, column), count.value)
                    count.value += 1

    def pixel(index: Value) -> Any:
        return load_record(job.work, _Pixel, minimum(index, count.value - 1))

    for channel in loop(0, job.inputs):
        for v in loop(0, job.width, _VECTORS * b.lanes):
            for first in loop(0, count.value, _PIXELS):
                checkpoint(job.watch)
                _add_columns(b, [pixel(first + i) for i in range(_PIXELS)], channel, v)
    for at in (b.sum(*pixel(index)) for index in loop(0, count.value)):
        store(at, load(at, b.real) + load(b.bias, b.real))


@traced_routine(Unsettled)
def settle(job: Any, size: int) -> None:
    b, pending, is_sparse = _Block(job, size), Cell(job.pending), Cell(constant(0).equals(1))
    cells = b.x_rows * b.x_columns
    # Looking for zeros costs about as much as 20 taps for each cell. With a weight that is not
    # ordinary every sum is pending, and zeros do count.
    looks = (job.x_is_ordinary.equals(0) | (job.pending * b.area > 20 * cells)) & (
        job.weights_are_ordinary > 0
    )
    with when(looks):
        pending.value = _by_window(b)
        is_sparse.value = 4 * _nonzeros(b) < pending.value * job.inputs
    for scatters in branches(is_sparse.value):
        if scatters:
            _by_scattering(b)
        else:
            with when(pending.value * 4 > COLUMN_ROWS * b.lanes):
                _by_tile(b)
            _by_pixel(b)
