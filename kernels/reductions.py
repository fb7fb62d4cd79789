"""What the pools compute, traced for scalars and vectors, so that every device rounds alike.

A window is folded down each column, then across the columns.

A whole plane must give the same bits in any order, so it is reduced in integers, whose sums and
maxima are associative. For a mean, a first pass finds the largest magnitude. That fixes a grid, and
a second pass splits each value into a whole number of coarse steps and one of fine steps.
"""

from .trace import F64, I64, Value, fma, llvm, maximum, minimum, select, size_of

_MANTISSA, _BIAS = 52, 1023


def larger(best: Value, value: Value, signed: bool) -> Value:
    """The larger of the two; NaN if either is."""
    if not value.is_float:
        return llvm("smax" if signed else "umax", best, value)
    return select(best.equals(best), select(best > value, best, value), best)


def lowest(size: int) -> int:
    """The smallest signed integer of `size` bytes, which is also the sign bit."""
    return -(1 << (8 * size - 1))


def _mirrored(bits: Value) -> Value:
    """Reverse the order of the negative numbers, which floats store as sign and magnitude."""
    size = size_of(bits.element)
    return bits ^ ((bits >> (8 * size - 1)) & ~lowest(size))


def rank(value: Value, signed: bool) -> Value:
    """A signed integer that sorts as `value` does, with -0 below +0 and NaN above all."""
    sign = lowest(size_of(value.element))
    if not value.is_float:
        return value if signed else value ^ sign
    return select(value.equals(value), _mirrored(value.bits()), ~sign)


def unrank(key: Value, is_float: bool, signed: bool) -> Value:
    return _mirrored(key).as_float() if is_float else rank(key, signed)


def extremes(value: Value) -> tuple[Value, Value]:
    """Two integers whose maxima are the bits of the largest magnitude of each sign."""
    return value.bits(), value.bits() ^ lowest(size_of(value.element))


def _magnitudes(peaks: tuple[Value, Value]) -> tuple[Value, Value]:
    above, below = (maximum(peak, 0).as_float().cast("fpext", F64) for peak in peaks)
    return above, below


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + _BIAS) << _MANTISSA).as_float()


def _exponent(peaks: tuple[Value, Value]) -> Value:
    above, below = _magnitudes(peaks)
    biased = maximum(above.bits(), below.bits()) >> _MANTISSA
    return minimum(maximum(biased - _BIAS, 1 - _BIAS), _BIAS - 1)


def scale(peaks: tuple[Value, Value]) -> Value:
    """The power of two that brings every value of a plane inside (-4, 4)."""
    return _power_of_two(-_exponent(peaks))


def step_bits(count: int) -> int:
    """A coarse step is 2**-bits and a fine one 2**(-2*bits): `count` squares then fit in int64."""
    return min(46, 58 - count.bit_length())


def needs_fine_steps(bits: Value, size: int) -> Value:
    """Below 2**16 cells, coarse steps alone err by less than an eighth of float32's rounding."""
    return bits < (step_bits(2**16 - 1) if size == 4 else 64)


def _rounder(bits: Value) -> Value:
    """Adding this rounds to a multiple of 2**-bits, and leaves the multiple in the low bits."""
    return _power_of_two(_MANTISSA - bits) * 1.5


def steps(value: Value, factor: Value, bits: Value, squares: bool) -> tuple[Value, Value]:
    """The coarse and fine steps of a scaled value or its square, each plus its rounder's bits."""
    value = value.cast("fpext", F64)
    a, b = (value * factor,) * 2 if squares else (value, factor)
    rounder = value.like(_rounder(bits))
    coarse = fma(a, b, rounder)
    fine = fma(a, b, rounder - coarse) + _rounder(bits * 2)
    return coarse.bits(), fine.bits()


def mean(
    sums: tuple[Value, Value], peaks: tuple[Value, Value], count: Value, bits: Value, squares: bool
) -> Value:
    """The float64 mean, or root mean square, from the sums of `steps`, which may have wrapped."""
    coarse = sums[0] - count * _rounder(bits).bits()
    fine = (sums[1] - count * _rounder(bits * 2).bits()).cast("sitofp", F64)
    fine = select(needs_fine_steps(bits, size_of(peaks[0].element)), fine, 0)
    divisor, step = count.cast("sitofp", F64), _power_of_two(-bits)
    # The sum has more bits than a float, so divide first and keep the remainder exact.
    whole = llvm("rint", coarse.cast("sitofp", F64) / divisor)
    remainder = (coarse - whole.cast("fptosi", I64) * count).cast("sitofp", F64)
    scaled = (whole + fma(fine, step, remainder) / divisor) * step
    finite = (llvm("sqrt", scaled) if squares else scaled) * _power_of_two(_exponent(peaks))
    above, below = _magnitudes(peaks)
    unbounded = above + below if squares else above - below
    unbounded = select(unbounded.equals(unbounded), unbounded, float("nan"))
    return select((above < float("inf")) & (below < float("inf")), finite, unbounded)
