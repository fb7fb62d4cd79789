"""What the pools compute, traced for scalars and vectors, so that every device rounds alike.

A window is folded down each column, then across the columns. A sum has the order of a box filter's.

A whole plane must give the same bits in any order, so it is reduced in integers, whose sums and
maxima are associative. For a mean, a first pass finds the largest magnitude. That fixes a grid, and
a second pass splits each value into a whole number of coarse steps and one of fine steps.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from ..ir.trace import F64, I64, Cell, Value, fma, llvm, loop, maximum, minimum, select, size_of
from .structure import box_levels, box_sum

Levels = tuple[int, int] | None  # a sum's `box_levels` down and across; None for a maximum

# A plane's state is four 64-bit integers: two peaks, then two sums.
PEAKS, SUMS, STATE_WORDS = (0, 1), (2, 3), 4
COARSE_CELLS = 2**16  # in a smaller float32 plane, coarse steps err by under 1/8 of its rounding
_MANTISSA, _BIAS = 52, 1023


def lowest(size: int) -> int:
    """The smallest signed integer of `size` bytes, which is also the sign bit."""
    return -(1 << (8 * size - 1))


def _larger(best: Value, value: Value, signed: bool) -> Value:
    """The larger of the two; NaN if either is."""
    if value.is_float:
        return select(best.equals(best), select(best > value, best, value), best)
    return select(_rank(best, signed) > _rank(value, signed), best, value)


def window_levels(operation: str, rows: int, columns: int) -> Levels:
    return (box_levels(rows), box_levels(columns)) if operation == "average" else None


def fold_window(
    read: Callable[[Value, Value], Value], rows: Value, columns: Value, form: str, levels: Levels
) -> Value:
    """The sum or the maximum of `read(row, column)` over a window."""
    averages, (down, across) = levels is not None, levels or (0, 0)

    def chain(count: Value, depth: int, term: Callable[[Value], Value]) -> Value:
        if depth:
            return box_sum(read(rows.like(0), rows.like(0)).like(0), count, depth, term)
        total = Cell(term(count.like(0)))
        for index in loop(count.like(1), count):
            value = term(index)
            total.value = (
                total.value + value if averages else _larger(total.value, value, form[1] == "i")
            )
        return total.value

    return chain(columns, across, lambda column: chain(rows, down, lambda row: read(row, column)))


def _mirrored(bits: Value) -> Value:
    """Reverse the order of the negative numbers, which floats store as sign and magnitude."""
    size = size_of(bits.element)
    return bits ^ ((bits >> (8 * size - 1)) & ~lowest(size))


def _negative_nans(bits: Value) -> int:
    """How many bit patterns lie below that of minus infinity, once mirrored."""
    return 2 ** (_MANTISSA if size_of(bits.element) == 8 else 23) - 1


def _rank(value: Value, signed: bool) -> Value:
    """A signed integer that sorts as `value` does, with -0 below +0 and every NaN above all."""
    if not value.is_float:
        return value if signed else value ^ lowest(size_of(value.element))
    return _mirrored(value.bits()) - _negative_nans(value)  # which wraps those round to the top


def _canonical(value: Value) -> Value:
    return select(value.equals(value), value, float("nan"))


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + _BIAS) << _MANTISSA).as_float()


def step_bits(area: int) -> int:
    """A coarse step is 2**-bits and a fine one 2**(-2*bits): `area` squares then fit in int64."""
    return min(46, 58 - area.bit_length())


def _rounder(bits: Value) -> Value:
    """Adding this rounds to a multiple of 2**-bits, and leaves the multiple in the low bits."""
    return _power_of_two(bits.like(_MANTISSA) - bits) * 1.5


class Reduction(NamedTuple):
    """The "global max", "global average" or "global rms" of values in one format."""

    name: str
    form: str

    @property
    def has_sums(self) -> bool:
        return self.name != "global max"

    @property
    def result_size(self) -> int:
        return 8 if self.has_sums else int(self.form[2:])

    @property
    def peak_type(self) -> Any:
        return ir.IntType(8 * int(self.form[2:]))

    def peaks(self, value: Value) -> list[Value]:
        """The first pass takes the maxima of these: for a mean, each sign's largest magnitude."""
        if self.has_sums:
            return [value.bits(), value.bits() ^ lowest(size_of(value.element))]
        return [_rank(value, self.form[1] == "i")]

    def _magnitude(self, peak: Value) -> Value:
        return maximum(peak, 0).cast("trunc", self.peak_type).as_float().cast("fpext", F64)

    def largest(self, peaks: Sequence[Value]) -> Value:
        """A plane's largest magnitude, in float64."""
        return self._magnitude(maximum(*peaks))

    def _exponent(self, peaks: Sequence[Value]) -> Value:
        biased = self.largest(peaks).bits() >> _MANTISSA
        return minimum(maximum(biased - _BIAS, 1 - _BIAS), _BIAS - 1)

    def scale(self, peaks: Sequence[Value]) -> Value:
        """The power of two that brings every value of a plane inside (-4, 4)."""
        return _power_of_two(-self._exponent(peaks))

    def needs_fine_steps(self, bits: Value) -> Value:
        return bits < (step_bits(COARSE_CELLS - 1) if self.form[2:] == "4" else 64)

    def steps(self, value: Value, scale: Value, bits: Value) -> list[Value]:
        """The second pass sums these: the coarse and fine steps, each plus its rounder's bits."""
        value = value.cast("fpext", F64)
        a, b = (value * scale,) * 2 if self.name == "global rms" else (value, scale)
        rounder = value.like(_rounder(bits))
        coarse = fma(a, b, rounder)
        fine = fma(a, b, rounder - coarse) + _rounder(bits * 2)
        return [coarse.bits(), fine.bits()]

    def result(self, state: Sequence[Value], area: Value, bits: Value) -> Value:
        """The maximum in the values' own format, or a mean in float64."""
        if not self.has_sums:
            key = state[0].cast("trunc", self.peak_type)
            if self.form[1] != "f":
                return _rank(key, self.form[1] == "i")
            return _canonical(_mirrored(key + _negative_nans(key)).as_float())

        peaks, squares = state[:2], self.name == "global rms"
        coarse = state[2] - area * _rounder(bits).bits()  # which undoes any wrapping
        fine = (state[3] - area * _rounder(bits * 2).bits()).cast("sitofp", F64)
        fine = select(self.needs_fine_steps(bits), fine, 0)
        divisor, step = area.cast("sitofp", F64), _power_of_two(-bits)
        # The sum has more bits than a float, so divide first and keep the remainder exact.
        whole = llvm("rint", coarse.cast("sitofp", F64) / divisor)
        remainder = (coarse - whole.cast("fptosi", I64) * area).cast("sitofp", F64)
        scaled = (whole + fma(fine, step, remainder) / divisor) * step
        finite = llvm("sqrt", scaled) if squares else scaled
        finite *= _power_of_two(self._exponent(peaks))
        above, below = map(self._magnitude, peaks)
        unbounded = _canonical(above + below if squares else above - below)
        return select((above < float("inf")) & (below < float("inf")), finite, unbounded)
