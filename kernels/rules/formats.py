"""Conversions between the formats that arrays store and the floats that sums use.

A format is NumPy's type string, such as "<f4" or ">u2". bfloat16 is spelled "<g2".
On its way, a float may pass through the kind VALUES, which has 0 for NaN, or through VALIDITY,
which has 0 for NaN and 1 for anything else.
"""

import itertools
import sys

import numpy as np
from llvmlite import ir

from ..ir.host import FEATURES
from ..ir.trace import F32, F64, FLOATS, I32, Value, fma, llvm, maximum, minimum, select, size_of

NATIVE, _FOREIGN = ("<", ">") if sys.byteorder == "little" else (">", "<")
VALUES, VALIDITY = "z", "v"
_I16 = ir.IntType(16)


def float_format(size: int) -> str:
    return f"{NATIVE}f{size}"


def stored_type(form: str) -> ir.Type:
    """The type to load or store. Anything but a native float32 or float64 moves as integers."""
    size = int(form[2:])
    return FLOATS[size] if form in (float_format(4), float_format(8)) else ir.IntType(8 * size)


def convert(value: Value, *forms: str) -> Value:
    """Convert a stored value through each format in turn, rounding to nearest even."""
    for source, target in itertools.pairwise(forms):
        if source != target and source[1] in "biu" and target[1] in "iu":
            value = _between_integers(value, source, target)
        elif source != target:
            value = _encode(_decode(value, source, F64 if target[2:] == "8" else F32), target)
    return value


def _between_integers(value: Value, source: str, target: str) -> Value:
    """Saturate, without the floats that could not hold every integer."""
    if source[0] == _FOREIGN:
        value = llvm("bswap", value)
    size, is_signed = int(target[2:]), source[1] == "i"
    if source[1] == "b":
        value = (~value.equals(0)).cast("zext", value.element)
    else:
        own, other = (np.iinfo(form[1:]) for form in (source, target))
        if other.min > own.min:
            value = maximum(value, other.min)
        if other.max < own.max:
            value = minimum(value, other.max) if is_signed else llvm("umin", value, other.max)
    change = "trunc" if size < int(source[2:]) else "sext" if is_signed else "zext"
    value = value.cast(change, ir.IntType(8 * size))
    return llvm("bswap", value) if target[0] == _FOREIGN else value


def _decode(value: Value, form: str, real: ir.Type) -> Value:
    kind, size = form[1], int(form[2:])
    if form[0] == _FOREIGN:
        value = llvm("bswap", value)
    if kind == "b":
        return (~value.equals(0)).cast("uitofp", real)
    if kind in "iu":
        return value.cast("sitofp" if kind == "i" else "uitofp", real)
    if kind == "g":
        return (value.cast("zext", I32) << 16).as_float()
    return _from_half(value) if size == 2 else value.as_float()


def _encode(value: Value, form: str) -> Value:
    kind, size = form[1], int(form[2:])
    if kind in "iu":
        value = _to_integer(value, size, signed=kind == "i")
    elif kind in (VALUES, VALIDITY):
        value = _resize(value, size)
        value = select(value.equals(value), value if kind == VALUES else value.like(1), 0)
    elif size == 2:
        value = (_to_bfloat if kind == "g" else _to_half)(_resize(value, 4))
    else:
        value = _resize(value, size)
    return llvm("bswap", value.bits()) if form[0] == _FOREIGN else value


def _resize(value: Value, size: int) -> Value:
    return value.cast("fpext" if size > size_of(value.element) else "fptrunc", FLOATS[size])


def _to_integer(value: Value, size: int, signed: bool) -> Value:
    """Round and saturate; NaN becomes 0."""
    element = ir.IntType(8 * size)
    end = 2 ** (8 * size - signed)
    if signed:
        value = maximum(select(value.equals(value), value, 0), -end)
    else:
        value = select(value > 0, value, 0)
    if size < 4:  # adding this rounds, and leaves the integer in the low bits
        rounder = 1.5 / float(np.finfo(f"f{size_of(value.element)}").eps)
        return (minimum(value, end - 1) + rounder).bits().cast("trunc", element)
    whole = llvm("rint", value)
    # No float holds the largest integer, so saturate after the cast.
    return select(whole >= end, end - 1, whole.cast("fptosi" if signed else "fptoui", element))


def _converts_halves(value: Value) -> bool:
    """If not, integers do it: LLVM would call helpers that a JIT lacks."""
    return value.is_vector and "f16c" in FEATURES  # only the CPU's kernels have vectors


def _from_half(half: Value) -> Value:
    if _converts_halves(half):
        return half.cast("bitcast", ir.HalfType()).cast("fpext", F32)
    bits = half.cast("sext", I32)
    size = (bits & 0x7FFF) << 13
    normal = size + select(size >= 0x0F800000, size.like(0x70000000), 0x38000000)
    subnormal = ((size + 0x38800000).as_float() - 2.0**-14).bits()
    return (select(size < 0x00800000, subnormal, normal) | (bits & -(2**31))).as_float()


def _to_half(value: Value) -> Value:
    if _converts_halves(value):
        return value.cast("fptrunc", ir.HalfType()).cast("bitcast", _I16)
    size = abs(value).bits()
    normal = minimum((size - 0x38000000 + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)
    subnormal = fma(abs(value), 1, 0.5).bits() - 0x3F000000
    half = select(size > 0x7F800000, 0x7E00, select(size < 0x38800000, subnormal, normal))
    return (half | ((value.bits() >> 16) & 0x8000)).cast("trunc", _I16)


def _to_bfloat(value: Value) -> Value:
    bits = value.bits()
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select(value.equals(value), rounded, 0x7FC0).cast("trunc", _I16)
