"""Compare and size up arrays of any type, NaNs and infinities among them."""

import numpy as np

from ..problem import dtypes
from ..problem.arrays import Array

PLANE = 2, 3  # the axes of one channel of one sample


def epsilon(dtype: dtypes.DType) -> float:
    """Zero for integers. NumPy knows bfloat16 only as a type of kind "V"."""
    if dtypes.kind(dtype) not in "fc":
        return 0.0
    return 2.0**-7 if dtype.kind == "V" else float(np.finfo(dtype).eps)


def loudness(dtype: dtypes.DType) -> float:
    """A factor that makes values huge, and leaves room to sum them."""
    return float(np.finfo("f4" if dtype.kind == "V" else dtype).max) ** 0.5 if epsilon(dtype) else 1


def _wide_type(y: Array) -> type:
    return complex if y.dtype.kind == "c" else float


def widened(y: Array) -> Array:
    return y.astype(_wide_type(y), copy=False)


def differs(a: Array, b: Array) -> Array:
    """Where two arrays are not equal. NaN equals NaN."""
    return (a != b) & ((a == a) | (b == b))


def gaps_between(y: Array, expected: Array) -> Array:
    """Zero only where the two are equal, and infinite where just one is finite."""
    gaps = abs(np.subtract(y, expected, dtype=_wide_type(y)))
    if y.dtype.kind in "iu":  # the widest have more digits than a float
        return np.maximum(gaps, y != expected)
    if np.isnan(gaps).any():
        return np.where(differs(y, expected), np.fmin(gaps, np.inf), 0)
    return gaps


def magnitudes(y: Array) -> Array:
    """Each plane's largest finite magnitude."""
    wide = widened(y)
    return np.max(abs(wide), PLANE, keepdims=True, initial=0, where=np.isfinite(wide))


def variations(y: Array) -> Array:
    """Each plane's range, or its largest magnitude if that is less. Offsets do not add to it."""
    wide = widened(y)

    def largest(part: Array) -> Array:
        return np.max(part, PLANE, keepdims=True, initial=-np.inf, where=np.isfinite(wide))

    ranges = [largest(part) + largest(-part) for part in (wide.real, wide.imag)]
    return np.minimum(np.hypot(*np.maximum(ranges, 0)), magnitudes(y))
