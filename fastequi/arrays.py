"""Accept arrays as users have them, and give results back as the same kind.

Every public function crosses the boundary in the same way, with no copy:

    if is_chunked(x):
        ...                                # Dask arrays belong to `chunked`
    x, origin = accept("x", x)             # a view with `shape`, `dtype` and `strides` in bytes
    weight = as_array("weight", weight)    # always a NumPy array
    y = origin.empty(shape, dtype)         # or `origin.writable(out)`, and then return `out`
    ...                                    # fill `y`, minding its strides
    return origin.wrap(y)
"""

import functools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .dtypes import DType
from .problem import Spec

Array: TypeAlias = NDArray[Any]


class Origin:
    """The library that an array came from. This class is NumPy's, and serves lists too."""

    name = "a NumPy array"
    channels_last = False  # whether (N, C, H, W) results are laid out as (N, H, W, C)

    def view(self, name: str, value: Any) -> Any:
        _refuse_masked(name, value)
        try:
            return np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: {error}") from None

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Memory for a result."""
        return np.empty(shape, dtype)

    def writable(self, out: Any) -> Any:
        """A view of the caller's `out`."""
        check_writable(out)
        return out

    def wrap(self, result: Any) -> Any:
        """What the caller gets for a result, whether `empty` made it or NumPy did."""
        return result


NUMPY = Origin()


@functools.cache
def _libraries(kind: type) -> frozenset[str]:
    """Known by name, so that no library is imported before its arrays turn up."""
    return frozenset(str(base.__module__).partition(".")[0] for base in kind.__mro__)


def is_chunked(value: Any) -> bool:
    return "dask" in _libraries(type(value))  # type: ignore[arg-type]


@functools.cache
def _finder(kind: type) -> Any:
    libraries = _libraries(kind)
    if "torch" in libraries:
        from .libraries.pytorch import origin_of
    elif libraries & {"jax", "jaxlib"}:
        from .libraries.jax import origin_of
    else:
        return lambda name, value: NUMPY
    return origin_of


def origin_of(name: str, value: Any) -> Origin:
    return _finder(type(value))(name, value)  # type: ignore[no-any-return, arg-type]


def accept(name: str, value: Any) -> tuple[Any, Origin]:
    """A view of the array that decides the result's kind, and its origin."""
    if type(value) is np.ndarray:
        return value, NUMPY
    origin = origin_of(name, value)
    if origin is NUMPY and is_chunked(value):
        raise TypeError(f"{name} is a Dask array, which this call does not take; use .compute()")
    return origin.view(name, value), origin


def as_array(name: str, value: Any) -> Array:
    """Any kind of array as NumPy's."""
    return origin_of(name, value).view(name, value)  # type: ignore[no-any-return]


def _refuse_masked(name: str, value: Any) -> None:
    if isinstance(value, list | tuple):
        for item in value if value and not np.isscalar(value[0]) else ():
            _refuse_masked(name, item)
    elif isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored. For missing pixels use "
            "conv(where(ok, x, 0)) / conv(ok); see 'Missing pixels' in docs/reference.md"
        )


def check_writable(out: Any) -> None:
    if type(out) is not np.ndarray:
        if not isinstance(out, np.ndarray):
            raise wrong_out(NUMPY, out)
        _refuse_masked("out", out)
    if not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")


def wrong_out(origin: Origin, out: Any) -> TypeError:
    return TypeError(f"out must be {origin.name}, as x is, got {type(out).__name__}")


def spec(array: Any) -> Spec:
    return Spec(array.shape, array.dtype, array.strides)


def overlap(x: Array, out: Array) -> bool:
    """Whether the two may share memory. Arrays that own theirs are much quicker to tell apart."""
    if x.flags.owndata and out.flags.owndata:
        return x is out
    return np.may_share_memory(x, out)


def detached(x: Array) -> Array:
    """A copy of `x` in memory of its own, for an `out` that overlaps it."""
    return x.copy(order="K")
