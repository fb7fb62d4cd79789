"""Add the terms of a few inputs to all the outputs that they reach.

Inputs are taken by channel, column and row, so each output meets its terms in the order of
summation. If all the inputs that are not zero are scattered, the results are the defined ones.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...ir.layout import Address
from ...ir.trace import Cell, Value, constant, fma, loop, maximum, minimum, select, shuffle, when
from ...rules.summation import compensated_step
from ..engine.compiler import traced_routine
from ..engine.copy import vectors
from ..engine.interrupts import checkpoint
from ..engine.memory import any_lane, load, prefetch, store
from ..engine.records import load_record, store_record
from ..engine.target import VECTOR_BYTES
from .block import BYTE, Arrays, Block, clear

_ROWS_AHEAD = 3


class Scattering(NamedTuple):
    arrays: Arrays
    limit: int  # the least magnitude that is scattered, as the bits of a float64; 0 for all
    marks: Address  # room for a byte for each column


class Input(NamedTuple):
    row: int
    column: int


def _list_inputs(b: Block, channel: Value, limit: Value, marks: Value) -> Value:
    """List them in the room of the pending vectors, and return how many there are."""
    geometry, count = b.geometry, Cell(constant(0))
    end = geometry.rows * geometry.pitch

    def is_listed(values: Value) -> Value:
        return (abs(values) >= limit) & values.differs(0)

    # Walking down a column is slow, so first mark those that are worth it.
    clear(marks, marks + geometry.pitch + VECTOR_BYTES)
    for row in loop(0, end, geometry.pitch):
        for column in loop(0, geometry.pitch, b.lanes):
            found = is_listed(b.vector(b.x(channel, row + column)))
            with when(any_lane(found)):
                store(marks + column, b.bytes(marks, column) | found.cast("zext", BYTE))
    for column in loop(0, geometry.pitch):
        with when(load(marks + column, BYTE).differs(0)):
            for row in loop(0, geometry.rows):
                with when(is_listed(load(b.x(channel, row * geometry.pitch + column), b.real))):
                    store_record(b.listed(0), Input(row, column), count.value)
                    count.value += 1
    return count.value


def _reached(b: Block, at: Any, columns: tuple[Value, Value]) -> Iterator[tuple[Any, ...]]:
    """The vectors of outputs under whose kernel `columns` an input lies.

    For each: its offset in bytes, how many lanes count, and the first lane's kernel row and column.
    """
    geometry, shape = b.geometry, b.filter
    first = maximum(columns[0], at.column - (geometry.pitch - shape.columns))
    last = minimum(columns[1] - 1, at.column)
    for row in loop(
        maximum(at.row - (geometry.rows - shape.rows), 0), minimum(at.row + 1, shape.rows)
    ):
        for back, count in vectors(maximum(last + 1 - first, 0), b.lanes):
            cell = (at.row - row) * geometry.pitch + at.column - last + back
            yield cell * b.size, count, row, last - back


@traced_routine(Scattering)
def scatter(job: Any, compensated: bool) -> None:
    """An output's sum is head + tail: a compensated one, or a total and the open partial sum."""
    b, arrays = Block(job.arrays, 8), job.arrays
    shape = b.filter

    def add_terms(channel: Value, at: Any, columns: tuple[Value, Value]) -> None:
        x = b.zero.like(load(b.x(channel, at.row * b.geometry.pitch + at.column), b.real))
        size = select(abs(x) < math.inf, abs(x), 0)
        for offset, count, row, column in _reached(b, at, columns):
            weights = b.vector(b.weight(channel, row, column - (b.lanes - 1)))
            weights = shuffle(weights, weights, range(b.lanes - 1, -1, -1))
            for array in (arrays.tail, arrays.head, arrays.magnitudes):
                prefetch(array + offset - _ROWS_AHEAD * b.geometry.pitch * b.size)
            tail = b.vector(arrays.tail + offset)
            if compensated:
                head, tail = compensated_step(b.vector(arrays.head + offset), tail, x, weights)
                store(arrays.head + offset, head, count)
            else:
                tail = fma(x, weights, tail)
            store(arrays.tail + offset, tail, count)
            magnitudes = fma(size, abs(weights), b.vector(arrays.magnitudes + offset))
            store(arrays.magnitudes + offset, magnitudes, count)

    def close_partials(at: Any, columns: tuple[Value, Value]) -> None:
        for offset, count, *_ in _reached(b, at, columns):
            total = b.vector(arrays.head + offset) + b.vector(arrays.tail + offset)
            store(arrays.head + offset, total, count)
            store(arrays.tail + offset, b.zero, count)

    def listed(index: Value) -> Any:
        return load_record(b.listed(0), Input, index)

    # If each kernel column is a partial sum, one column of x opens and closes one for each output.
    by_column = shape.partial_columns.equals(1)
    span = select(by_column, shape.columns, shape.partial_columns)
    for channel in loop(0, shape.channels):
        count = _list_inputs(b, channel, job.limit.as_float(), job.marks)
        for first in loop(0, shape.columns, span):
            columns, closed = (first, minimum(first + span, shape.columns)), Cell(constant(0))
            for index in loop(0, count):
                checkpoint(arrays.watch)
                add_terms(channel, listed(index), columns)
                if not compensated:
                    is_last_of_column = listed(index).column.differs(listed(index + 1).column)
                    with when((index + 1).equals(count) | by_column & is_last_of_column):
                        for opened in loop(closed.value, index + 1):
                            close_partials(listed(opened), columns)
                        closed.value = index + 1
