"""The activations, traced for scalars and vectors. No libm, so every device rounds alike."""

import math
from collections.abc import Callable, Sequence

from ..ir.trace import F32, Value, fma, maximum, minimum, select

# ln 2 in two parts; the first has so few bits that its multiples are exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
_SATURATED = 20.0  # 1 + exp(-2 * this) rounds to 1
_LIFT = 96  # times 2 to this power, an exponential that would be subnormal is normal

# Chebyshev fits, highest power first, of (a + 4) * exp(a*a / 2) * P(Z > a) in (a - 4) / (a + 4).
_TAIL_32 = (
    -0.000125558386, 0.000188996519, 0.00156688169, -0.00352097282, -0.00752540242,
    0.0604061855, -0.186523307, 0.387136683, -0.607896594, 0.755285139,
)  # fmt: skip
_TAIL_64 = (
    -9.653425420228504e-10, 7.26954547902669e-11, 1.392402399350171e-08, 1.457859334703646e-08,
    -7.63808205349045e-08, -1.5426320536771075e-07, 2.6368248576407624e-07,
    1.0198048518135172e-06, -6.25132104047868e-07, -5.918892731763236e-06, 7.150055959216099e-07,
    3.5144181157760973e-05, -1.9078665316613576e-06, -0.0002310948183193762,
    0.00013334425401904912, 0.0016308184418903596, -0.0034796923622425332, -0.007540188965593059,
    0.06039657489069947, -0.18652185795969417, 0.38713740074221886, -0.6078966419718917,
    0.7552851304157515,
)  # fmt: skip


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def _underflow(x: Value) -> float:
    """Below this, an exponential rounds to zero."""
    return -104.0 if x.element == F32 else -746.0


def _layout(x: Value) -> tuple[int, int]:
    """The bits in the mantissa, and the exponent's bias."""
    return (23, 127) if x.element == F32 else (52, 1023)


def _exp_parts(x: Value, lift: int) -> tuple[Value, Value]:
    """(p, s) with exp(x) * 2**lift = (1 + p) * s for x <= 0. The power of two s must be normal."""
    (mantissa, bias), degree = _layout(x), 7 if x.element == F32 else 13
    rounder = 1.5 * 2.0**mantissa + bias + lift  # its lowest bits become the exponent of s
    shifted = fma(x, math.log2(math.e), rounder)
    whole = shifted - rounder
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(degree, 0, -1)])
    return series * rest, (shifted.bits() << mantissa).as_float()


def _lifted_exp(x: Value) -> Value:
    p, s = _exp_parts(x, _LIFT)
    return fma(p, s, s)


def _lowered(x: Value) -> Value:
    """x / 2**_LIFT for x >= 0, made in the bits, since a product that is subnormal is slow."""
    mantissa, bias = _layout(x)
    least = 2.0 ** (_LIFT + 1 - bias)  # adding this leaves a subnormal's bits in the mantissa
    subnormal = (x + least).bits() - (_LIFT + 1 << mantissa)
    return select(x < least, subnormal, x.bits() - (_LIFT << mantissa)).as_float()


def relu(x: Value, slope: Value) -> Value:
    return maximum(x, 0)


def leaky_relu(x: Value, slope: Value) -> Value:
    return select(x < 0, x * slope, x)


def sigmoid(x: Value, slope: Value) -> Value:
    underflows = x < _underflow(x)  # and getting to zero by way of subnormals is slow
    lifted = _lifted_exp(select(underflows, 0, -abs(minimum(x, 2 * _SATURATED))))
    small = select(underflows, 0, lifted * 2.0**-_LIFT)
    return select(x < 0, small, 1) / (small + 1)


def tanh(x: Value, slope: Value) -> Value:
    p, s = _exp_parts(minimum(abs(x), _SATURATED) * -2, 0)
    expm1 = fma(p, s, s - 1)
    size = abs(expm1 / (expm1 + 2))
    return select(x < 0, -size, size)


def silu(x: Value, slope: Value) -> Value:
    return maximum(x, _underflow(x)) * sigmoid(x, slope)


def gelu(x: Value, slope: Value) -> Value:
    """max(x, 0) - a * P(Z > a), with a = |x|."""
    limit, tail = (15.0, _TAIL_32) if x.element == F32 else (39.0, _TAIL_64)
    a = minimum(abs(x), limit)
    scale = a.like(1) / (a + 4)
    factor = _polynomial((a - 4) * scale, tail) * scale
    return maximum(x, 0) - _lowered(factor * _lifted_exp(a * a * -0.5) * a)


ACTIVATIONS: dict[str, Callable[[Value, Value], Value]] = {
    function.__name__: function for function in (relu, leaky_relu, sigmoid, tanh, silu, gelu)
}
