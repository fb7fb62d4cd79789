"""Accept arrays as users have them."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .problem import Spec

Array: TypeAlias = NDArray[Any]


def as_array(name: str, value: Any) -> Array:
    _refuse_masked(name, value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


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
            raise TypeError(f"out must be a NumPy array, got {type(out).__name__}")
        _refuse_masked("out", out)
    if not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")


def spec(array: Array) -> Spec:
    return Spec(array.shape, array.dtype, array.strides)


def detached(x: Array) -> Array:
    """A copy of `x` in memory of its own, for an `out` that overlaps it."""
    return x.copy(order="K")
