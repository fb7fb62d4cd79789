"""Check SciPy's kinds of argument. The errors have its types, so that callers' handlers work."""

import operator
from typing import Any

import numpy as np

from ..problem import dtypes
from ..problem.dtypes import DType
from ..problem.meaning import bare

_MODES = {
    "reflect": "symmetric",
    "constant": "constant",
    "nearest": "replicate",
    "mirror": "reflect",
    "wrap": "circular",
    "grid-mirror": "symmetric",
    "grid-constant": "constant",
    "grid-wrap": "circular",
}


def padding_mode(mode: Any) -> str:
    """The engine's name for one of SciPy's modes."""
    if not isinstance(mode, str) or mode not in _MODES:
        raise RuntimeError(
            f"boundary mode not supported: mode must be one of {', '.join(map(repr, _MODES))}, "
            f"got {mode!r}"
        )
    return _MODES[mode]


def for_each(name: str, value: Any, count: int) -> list[Any]:
    """One value for all of `count` axes, or one for each."""
    if isinstance(value, str) or not np.iterable(value):
        return [value] * count
    if len(values := list(value)) != count:
        raise RuntimeError(
            f"{name} has {len(values)} values for {count} axes, but a sequence argument must have "
            "length equal to input rank, or to len(axes)"
        )
    return values


def one_axis(axis: Any, ndim: int) -> int:
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(f"axis {axis} is out of range for input of {ndim} axes")
    return int(axis % ndim)


def several_axes(axes: Any, ndim: int) -> list[int]:
    if axes is None:
        return list(range(ndim))
    found = [one_axis(axis, ndim) for axis in (axes if np.iterable(axes) else [axes])]
    if len(set(found)) < len(found):
        raise ValueError(f"axes must be unique, got {axes!r}")
    return found


def number(name: str, value: Any, kinds: str = "biuf") -> Any:
    array = bare(name, float(value) if type(value) is int else value)
    if array.ndim or dtypes.kind(array.dtype) not in kinds:
        raise TypeError(f"{name} must be one {'real ' * ('c' not in kinds)}number, got {value!r}")
    return complex(array) if array.dtype.kind == "c" else float(array)


def cells_before(taps: int, origin: Any) -> int:
    """How many of a correlation's cells lie before the one that it is centred on."""
    before = taps // 2 + operator.index(origin)
    if not 0 <= before < taps:
        raise ValueError(
            f"invalid origin {origin}: for {taps} weights it must be from {-(taps // 2)} to "
            f"{(taps - 1) // 2}"
        )
    return before


def supported(name: str, dtype: DType) -> DType:
    try:
        return dtypes.check(name, dtype)
    except TypeError as error:
        raise RuntimeError(str(error)) from None
