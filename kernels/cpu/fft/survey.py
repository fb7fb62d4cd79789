"""Measure the values of a tile or of a kernel, before they are transformed."""

import math
from typing import Any, NamedTuple

from ...ir.layout import Address
from ...ir.trace import (
    F64,
    FLOATS,
    Cell,
    Operand,
    Value,
    constant,
    fma,
    llvm,
    loop_while,
    maximum,
    minimum,
    select,
    total,
    when,
)
from ..engine import target
from ..engine.compiler import traced_routine
from ..engine.copy import vectors
from ..engine.memory import any_lane, count_lanes, load
from ..engine.records import load_record, store_record

# With magnitudes under the first and norms over the second, no product leaves float64's range.
LARGEST, LEAST_NORM = 2.0**400, 2.0**-440
_EXPONENT = 0x7FF << 52


class Survey(NamedTuple):
    """Of the values under a limit, which are *kept*. Floats here are the bits of a float64."""

    limit: int
    peak: int
    total: int  # of the magnitudes
    squares: int
    nonzeros: int
    outliers: int  # values from the limit on, infinities among them
    nans: int


class Values(NamedTuple):
    address: Address
    length: int
    limit: int  # the bits of a float64
    survey: Address  # to write


def sum_of_lanes(vector: Value) -> Value:
    return total([vector[lane] for lane in range(vector.lanes)])


def real_bits(value: Operand) -> Value:
    """A float64 as a record holds it."""
    return constant(0, F64).like(value).bits()


def wide(value: Value) -> Value:
    return value.cast("fpext", F64)


def norm(squares: Value) -> Value:
    """No less than the true one, even if squares underflowed."""
    return llvm("sqrt", squares) + LEAST_NORM


def power_of_two_below(value: Value) -> Value:
    return (value.bits() & _EXPONENT).as_float()


def read_survey(address: Value) -> Any:
    found = load_record(address, Survey)
    return Survey(*(bits.as_float() for bits in found[:4]), *found[4:])


@traced_routine(Values)
def survey(values: Any, size: int, exact: bool) -> None:
    """Without `exact`, it counts NaNs as outliers and measures nothing else."""
    real, lanes = FLOATS[size], 2 * target.lanes(size)  # two vectors, to hide the latency
    limit = values.limit.as_float().cast("fptrunc", real)
    peak, sizes_total, squares = (Cell(constant(0, real, lanes)) for _ in range(3))
    nonzeros, others, nans = (Cell(constant(0)) for _ in range(3))
    for index, count in vectors(values.length, lanes):
        kept = Cell(abs(load(values.address + index * size, real, lanes, count)))
        is_kept = kept.value < limit
        with when(any_lane(~is_kept)):
            others.value += count_lanes(~is_kept)
            nans.value += count_lanes(~kept.value.equals(kept.value)) if exact else 0
            kept.value = select(is_kept, kept.value, 0)
        if exact:
            peak.value = maximum(peak.value, kept.value)
            sizes_total.value += kept.value
            squares.value = fma(kept.value, kept.value, squares.value)
            nonzeros.value += count_lanes(kept.value > 0)
    highest = peak.value[0]
    for lane in range(1, lanes):
        highest = maximum(highest, peak.value[lane])
    found = Survey(
        limit=values.limit,
        peak=wide(highest).bits(),
        total=wide(sum_of_lanes(sizes_total.value)).bits(),
        squares=wide(sum_of_lanes(squares.value)).bits(),
        nonzeros=nonzeros.value,
        outliers=others.value - nans.value,
        nans=nans.value,
    )
    store_record(values.survey, found)


def common_unit(address: Value, length: Value, least: Value) -> Value:
    """A power of two of which every finite float64 is a multiple, or 0 if it is under `least`."""
    lanes = target.lanes(8)
    units, done = Cell(constant(LARGEST, F64, lanes)), Cell(constant(0))
    for _ in loop_while(lambda: (done.value < length) & ~any_lane(units.value < least)):
        sizes = abs(load(address + 8 * done.value, F64, lanes, length - done.value))
        lowest_bits = sizes - (sizes.bits() & sizes.bits() - 1).as_float()
        units.value = minimum(units.value, select(sizes > 0, lowest_bits, math.inf))
        done.value += lanes
    unit = units.value[0]
    for lane in range(1, lanes):
        unit = minimum(unit, units.value[lane])
    return select(unit < least, 0, power_of_two_below(unit))
