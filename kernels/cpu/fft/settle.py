"""Keep the estimates that can round only one way, and make the other outputs from their windows."""

import functools
import math
from typing import Any, NamedTuple

from ...ir.trace import FLOATS, Cell, Value, branches, constant, fma, loop, minimum, select, when
from ..engine.compiler import traced_routine
from ..engine.copy import vectors
from ..engine.interrupts import checkpoint
from ..engine.memory import first_lanes, load, opaque, prefetch, store
from ..engine.records import load_record
from .block import Arrays, Block, Pending
from .survey import power_of_two_below, sum_of_lanes

UNIT_ROUNDOFF = 2.0**-53
UNDERFLOW = 2.0**-1000  # more than all that subnormal results can lose
_NO_OVERFLOW = 2.0**1000
_PATIENCE = 16  # by how many the failures of `refine` may outnumber its successes
_ROWS_AHEAD = 4
_CHAINS = 4  # vectors that are summed side by side, to hide the latency


class Bound(NamedTuple):
    """How far an estimate may lie from the defined sum. Each is the bits of a float64.

    With M the sum of the magnitudes of an output's terms, that is `error + relative * M`.
    """

    error: int
    relative: int
    magnitude: int  # M is at most this, plus the output's own entry in `magnitudes`
    negligible: int  # a smaller bound means no error, since both sums lie on a coarser grid


class Estimates(NamedTuple):
    arrays: Arrays
    bound: Bound
    has_head: int  # an array that is not in use counts as zeros
    has_magnitudes: int  # which implies a head


def _round(
    head: Value, tail: Value, error: Value, bound: Any, bias: Value, precision: int
) -> tuple[Value, Value]:
    """The result, and whether every sum within `error` of head + tail gives it."""
    error = select(error < bound.negligible, 0, error)
    low, high = ((head + (tail + side)) + bias for side in (-error, error))
    return high, low.cast("fptrunc", FLOATS[precision]).equals(
        high.cast("fptrunc", FLOATS[precision])
    )


@traced_routine(Estimates)
def test_rounding(job: Any, precision: int) -> None:
    b, bound = Block(job.arrays, 8), Bound(*(bits.as_float() for bits in job.bound))
    arrays, bias = job.arrays, b.bias

    def judge(has_head: bool, has_magnitudes: bool, cell: Value) -> tuple[Value, Value]:
        head = b.vector(arrays.head + cell * b.size) if has_head else b.zero.like(-0.0)
        magnitude = b.zero.like(bound.magnitude)
        if has_magnitudes:
            magnitude += b.vector(arrays.magnitudes + cell * b.size)
        error = fma(magnitude, bound.relative, bound.error)
        results, is_sure = _round(head, b.vector(b.result(cell)), error, bound, bias, precision)
        if not has_magnitudes:
            return results, is_sure
        # A scattered infinity decides the sum, unless the finite terms may overflow too.
        is_decided = ~(abs(head) < math.inf) & (magnitude < _NO_OVERFLOW)
        return select(is_decided, head + bias, results), is_sure | is_decided

    for has_magnitudes in branches(job.has_magnitudes > 0):
        for has_head in [True] if has_magnitudes else branches(job.has_head > 0):
            b.rewrite(functools.partial(judge, has_head, has_magnitudes))


def _estimate(b: Block, cell: Value, most: Value) -> tuple[Value, Value, Value, Value]:
    """One window's sum in any order: its head, its tail, their error and the terms' magnitude.

    The head starts far from zero, so each term leaves its exponent alone, and what its rounding
    loses is easy to find. That holds if the magnitudes add up to no more than about `most`.
    """
    shape, start = b.filter, b.zero.like(8 * power_of_two_below(most))
    head, tail, magnitudes = Cell(start), Cell(b.zero), Cell(b.zero)
    for channel in loop(0, shape.channels):
        for row in loop(0, shape.rows):
            xs, weights = b.x(channel, cell + row * b.geometry.pitch), b.weight(channel, row, 0)
            for column, count in vectors(shape.columns, b.lanes):
                x, weight = (b.vector(first + column * b.size, count) for first in (xs, weights))
                prefetch(xs + (_ROWS_AHEAD * b.geometry.pitch + column) * b.size)
                rough = fma(x, weight, head.value)
                added = rough - head.value
                head.value, tail.value = rough, tail.value + fma(x, weight, -added)
                magnitudes.value += abs(added)
            rough = head.value + tail.value  # which keeps the tail small
            head.value, tail.value = rough, tail.value - (rough - head.value)
    steps, grain = shape.columns // b.lanes + 2, 10 * UNIT_ROUNDOFF * most
    roundings = steps * (steps * shape.channels * shape.rows + b.lanes) * b.lanes
    error = roundings.cast("sitofp", b.real) * UNIT_ROUNDOFF * grain
    magnitude = sum_of_lanes(magnitudes.value) + 2 * b.taps.cast("sitofp", b.real) * grain
    error = select(magnitude < 1.25 * most, error, math.inf)
    return sum_of_lanes(head.value - start), sum_of_lanes(tail.value), error, magnitude


@traced_routine(Estimates)
def refine(job: Any, precision: int) -> None:
    """Test each pending output again, on a close estimate from its own window, while that helps."""
    b, arrays, patience = Block(job.arrays, 8), job.arrays, Cell(constant(_PATIENCE))
    bound = Bound(*(bits.as_float() for bits in job.bound))

    def settle(cell: Value) -> None:
        with when(patience.value > 0):
            checkpoint(arrays.watch)
            own = load(arrays.magnitudes + cell * b.size, b.real)
            most = select(job.has_magnitudes > 0, own, 0) + bound.magnitude
            head, tail, error, magnitude = _estimate(b, cell, most)
            error = fma(magnitude, bound.relative, error + UNDERFLOW)
            result, is_sure = _round(head, tail, error, bound, b.bias, precision)
            is_sure &= error < math.inf
            with when(is_sure):
                store(b.result(cell), result)
            patience.value += select(is_sure, 1, -1)

    b.revisit(settle)


@traced_routine(Estimates)
def sum_by_columns(job: Any) -> None:
    """In place of `refine`, if each kernel column is a partial sum: make them one in each lane."""
    b, arrays = Block(job.arrays, 8), job.arrays
    shape, cells, count = b.filter, [Cell(constant(0)) for _ in range(_CHAINS)], Cell(constant(0))

    def sum_waiting() -> None:
        checkpoint(arrays.watch)
        totals = [Cell(b.zero[0]) for _ in cells]
        for channel in loop(0, shape.channels):
            for column in loop(0, shape.columns, b.lanes):
                partials = [Cell(b.zero) for _ in cells]
                tops = [opaque(b.x(channel, cell.value + column)) for cell in cells]
                for row in loop(0, shape.rows):
                    weights = b.vector(b.weight(channel, row, column))
                    for top, partial in zip(tops, partials, strict=True):
                        x = b.vector(top + row * b.geometry.pitch * b.size)
                        partial.value = fma(x, weights, partial.value)
                is_column = Value(first_lanes(shape.columns - column, b.lanes))
                for total, partial in zip(totals, partials, strict=True):
                    for lane in range(b.lanes):
                        total.value += select(is_column, partial.value, 0)[lane]
        for cell, total in zip(cells, totals, strict=True):
            store(b.result(cell.value), total.value + b.bias)

    def settle(cell: Value) -> None:
        """Outputs wait until there are enough to share the loads of weights."""
        for index, slot in enumerate(cells):
            slot.value = select(count.value <= index, cell, slot.value)
        count.value = (count.value + 1) % _CHAINS
        store(b.result(cell), b.zero[0])
        with when(count.value.equals(0)):
            sum_waiting()

    b.revisit(settle, most_lanes=b.lanes // 2)
    with when(count.value > 0):
        sum_waiting()


@traced_routine(Arrays)
def sum_in_order(arrays: Any, size: int) -> None:
    """Make each vector that holds a pending output, as the definition says."""
    b, count = Block(arrays, size), load_record(arrays.pending, Pending).vectors
    for index in loop(0, count, _CHAINS):
        checkpoint(arrays.watch, is_rare=True)
        cells = [load_record(b.listed(minimum(index + i, count - 1)), int) for i in range(_CHAINS)]
        for cell, results in zip(cells, b.ordered_sums(cells, b.lanes), strict=True):
            store(b.result(cell), results)
