"""The table of types: what a call computes in, and what it returns."""

import functools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..kernels.rules.formats import NATIVE

DType: TypeAlias = np.dtype[Any]
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_LARGEST_SIZE = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}
_SUPPORTED = "bool, integers, float16, bfloat16, float32, float64, complex64 and complex128"


class Types(NamedTuple):
    precision: DType  # float32 or float64: what the operands are rounded to, and the sum too
    reads_complex: bool  # whether the padded input is complex
    rounded: DType  # the floating or complex result
    result: DType  # the same, unless an integer type was asked for

    @property
    def is_complex(self) -> bool:
        return self.result.kind == "c"


def kind(dtype: DType) -> str:
    """NumPy's kind, with bfloat16 a float and an unsupported type "?"."""
    if dtype.kind == "V":
        return "f" if dtype.name == "bfloat16" else "?"
    is_long = dtype.type in (np.longdouble, np.clongdouble)
    fits = dtype.itemsize <= _LARGEST_SIZE.get(dtype.kind, -1)
    return dtype.kind if fits and not is_long and dtype.isbuiltin != 2 else "?"


def check(name: str, dtype: DType) -> DType:
    if kind(dtype) == "?":
        raise TypeError(f"{name} has type {dtype}; the supported types are {_SUPPORTED}")
    return dtype


def named(name: str) -> DType:
    """NumPy's type of this name. Its bfloat16 comes from another package."""
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise ImportError("bfloat16 needs a package: pip install ml_dtypes") from None
    return np.dtype(ml_dtypes.bfloat16)


@functools.cache
def of_torch(name: str, dtype: Any) -> DType:
    try:
        return check(name, named(str(dtype).removeprefix("torch.")))
    except TypeError:
        raise TypeError(f"{name} has type {dtype}; the supported types are {_SUPPORTED}") from None


def parse(value: Any) -> DType:
    """A type as NumPy, JAX or PyTorch names it."""
    if type(value).__module__ == "torch":
        return of_torch("dtype", value)
    try:
        return named(value) if isinstance(value, str) else np.dtype(value)
    except TypeError:
        raise TypeError(f"dtype must be a NumPy type, got {value!r}") from None


def requested(value: Any) -> DType:
    dtype = parse(value)
    if kind(dtype) in "b?":
        raise TypeError(f"dtype must be an integer, floating or complex type, got {dtype}")
    return native(dtype)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def format_of(dtype: DType) -> str:
    """The kernels' name for the type, or for each part of a complex one."""
    order = dtype.byteorder if dtype.byteorder in "<>" and dtype.itemsize > 1 else NATIVE
    if dtype.kind == "c":
        return f"{order}f{dtype.itemsize // 2}"
    return f"{order}{'g' if dtype.kind == 'V' else dtype.kind}{dtype.itemsize}"


def _precision(floating: DType) -> DType:
    return FLOAT64 if format_of(floating).endswith("8") else FLOAT32


def resolve(
    x: DType, weight: DType, bias: DType | None, fill: complex, wanted: DType | None
) -> Types:
    reads_complex = x.kind == "c" or isinstance(fill, complex)
    is_complex = reads_complex or any(t is not None and t.kind == "c" for t in (weight, bias))
    if wanted is not None and is_complex and wanted.kind != "c":
        raise TypeError(
            f"dtype={wanted} would drop the imaginary part; use complex64 or complex128"
        )
    if wanted is not None and kind(wanted) in "fc":
        rounded = wanted
    elif kind(x) in "fc":
        rounded = native(x)
    else:
        rounded = FLOAT32 if kind(weight) in "fc" and x.itemsize <= 2 else FLOAT64
    precision = _precision(rounded)
    if is_complex:
        rounded = np.result_type(precision, np.complex64)
    return Types(precision, reads_complex, rounded, rounded if wanted is None else wanted)
