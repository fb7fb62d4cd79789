"""Settle the outputs whose window tells the answer: a NaN, one value, or a neighbour's values."""

import math
from typing import Any, NamedTuple

from ...ir.trace import Cell, Value, branches, constant, loop, loop_while, minimum, select, when
from ..engine.compiler import traced_routine
from ..engine.interrupts import checkpoint
from ..engine.memory import any_lane, load, store
from ..engine.target import VECTOR_BYTES
from .block import BYTE, PENDING, Arrays, Block

# What a window holds somewhere. The last two compare it with the window of a neighbouring output.
NAN, OUTLIER, NONZERO, UNEVEN, UNLIKE_LEFT, UNLIKE_ABOVE = (1 << bit for bit in range(6))
_REMEMBERED = 8  # flat windows


class Flagging(NamedTuple):
    arrays: Arrays
    limit: int  # of outliers, as the bits of a float64


class Marking(NamedTuple):
    arrays: Arrays
    assumed: int  # flags that every window is taken to have,
    ignored: int  # and that none is


def _has(flags: Value, flag: int) -> Value:
    return (flags & flag).differs(0)


def _spread(flags: Value, cells: Value, taps: Value, pitch: Any) -> None:
    """Give each cell the flags of `taps` cells from it on, doubling the reach in each pass."""
    reach = Cell(constant(1))
    for _ in loop_while(lambda: reach.value < taps):
        more = minimum(reach.value, taps - reach.value)
        for at in loop(flags, flags + cells - more * pitch, VECTOR_BYTES):
            here, there = (load(at + step, BYTE, VECTOR_BYTES) for step in (0, more * pitch))
            store(at, here | there)
        reach.value += more


@traced_routine(Flagging)
def flag_windows(job: Any, size: int) -> None:
    b = Block(job.arrays, size)
    geometry, flags, limit = (
        b.geometry,
        job.arrays.flags,
        job.limit.as_float().cast("fptrunc", b.real),
    )
    cells = geometry.rows * geometry.pitch
    for cell in loop(0, cells, b.lanes):
        found = Cell(b.zero.bits())
        for channel in loop(0, b.filter.channels):
            steps = 0, -geometry.column_step, -geometry.row_step, 1, geometry.pitch
            values, left, above, right, below = (b.vector(b.x(channel, cell + s)) for s in steps)
            kinds = {
                NAN: ~values.equals(values),
                OUTLIER: abs(values) >= limit,
                NONZERO: ~values.equals(0),
                UNEVEN: ~(values.equals(right) & values.equals(below)),
                UNLIKE_LEFT: values.bits().differs(left.bits()),
                UNLIKE_ABOVE: values.bits().differs(above.bits()),
            }
            for flag, holds in kinds.items():
                found.value = select(holds, found.value | flag, found.value)
        store(flags + cell, found.value.cast("trunc", BYTE))
    _spread(flags, cells, b.filter.columns, 1)
    _spread(flags, cells, b.filter.rows, geometry.pitch)
    # The first column and row of outputs have no such neighbour.
    for at in loop(flags, flags + geometry.end, geometry.row_step):
        store(at, load(at, BYTE) | UNLIKE_LEFT)
    for at in loop(flags, flags + geometry.pitch, b.lanes):
        store(at, load(at, BYTE, b.lanes) | UNLIKE_ABOVE)


@traced_routine(Marking)
def mark_windows(job: Any, size: int, exact: bool) -> None:
    """List the pending outputs anew, less those that their window settles or a neighbour will."""
    b = Block(job.arrays, size)
    bias, (assumed, ignored) = b.bias, (bits.cast("trunc", BYTE) for bits in job[1:])

    def judge(cell: Value) -> tuple[Value, Value]:
        flags = b.bytes(job.arrays.flags, cell) & ~ignored | assumed
        results = b.vector(b.result(cell))
        is_sure = results.bits().differs(PENDING) if exact else abs(results) < math.inf
        is_sure &= ~_has(flags, OUTLIER)
        results = select(_has(flags, NONZERO), results, b.zero + bias)
        results = select(_has(flags, NAN), math.nan, results)
        is_new = _has(flags, UNLIKE_LEFT) & _has(flags, UNLIKE_ABOVE)
        return results, is_sure | ~_has(flags, NONZERO) | _has(flags, NAN) | ~is_new

    b.rewrite(judge)


@traced_routine(Arrays)
def settle_flat(arrays: Any, size: int) -> None:
    """Sum the pending windows of one value, once for each value."""
    b = Block(arrays, size)
    known = [Cell(constant(-1)) for _ in range(_REMEMBERED)]  # their cells, the latest first

    def settle(cell: Value) -> None:
        with when(~_has(load(arrays.flags + cell, BYTE), UNEVEN)):
            twin = Cell(constant(-1))
            for other in known:
                is_same = Cell(other.value >= 0)
                for channel in loop(0, b.filter.channels):
                    own, its = (load(b.x(channel, at), b.real) for at in (cell, other.value))
                    is_same.value &= own.equals(its)
                twin.value = select(is_same.value, other.value, twin.value)
            for is_new in branches(twin.value < 0):
                if is_new:
                    checkpoint(arrays.watch, is_rare=True)
                    store(b.result(cell), *b.ordered_sums([cell], 1))
                    for slot, at in zip(known, [cell, *(c.value for c in known)], strict=False):
                        slot.value = at
                else:
                    store(b.result(cell), load(b.result(twin.value), b.real))

    b.revisit(settle)


@traced_routine(Arrays)
def repeat_windows(arrays: Any, size: int) -> None:
    """Give each output the result of its neighbour, if their windows are the same."""
    b = Block(arrays, size)
    geometry = b.geometry
    columns = geometry.pitch - b.filter.columns + 1
    for row in loop(0, geometry.end, geometry.row_step):
        for first in loop(row, row + columns, b.lanes):
            flags, count = b.bytes(arrays.flags, first), row + columns - first
            is_new = _has(flags, UNLIKE_ABOVE)
            with when(any_lane(~is_new)):
                own, above = (b.vector(b.result(first - step)) for step in (0, geometry.row_step))
                store(b.result(first), select(is_new, own, above), count)
            with when(any_lane(is_new & ~_has(flags, UNLIKE_LEFT))):
                for cell in loop(first, first + minimum(count, b.lanes)):
                    is_own = _has(load(arrays.flags + cell, BYTE), UNLIKE_LEFT)
                    source = cell - select(is_own, 0, geometry.column_step)
                    store(b.result(cell), load(b.result(source), b.real))
