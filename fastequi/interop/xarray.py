"""Give a result the dims, name, attributes and coordinates of a `DataArray`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .regridding import Positions, Regridding


def wrapper(name: str, x: Any, regridding: Regridding) -> Callable[[Any], Any]:
    if regridding.adds_axis:
        raise ValueError(
            f"the result would have a channel axis, which {name}'s dims {x.dims} do not name; add "
            f"one with {name}.expand_dims, or use a bare kernel, which has no channel axes"
        )
    coords = x.coords.to_dataset()
    for axis in regridding.replaced:
        if labels := _along(coords, x.dims[axis]):
            raise _cannot_follow(name, labels, f"the result has other cells along {x.dims[axis]!r}")
    for axis in regridding.reduced:
        coords = coords.drop_vars(_along(coords, x.dims[axis]))
    for axis, positions in regridding.moved.items():
        if x.dims[axis] in coords.dims:
            coords = _moved(name, coords, x.dims[axis], positions)
    dims = [dim for axis, dim in enumerate(x.dims) if axis not in regridding.reduced]

    def wrap(values: Any) -> Any:
        result = type(x)(values, coords.coords, dims, attrs=x.attrs)
        result.name = x.name  # the constructor would replace None with a Dask array's name
        return result

    return wrap


def _along(coords: Any, dim: Any) -> list[Any]:
    return [label for label, variable in coords.variables.items() if dim in variable.dims]


def _cannot_follow(name: str, labels: list[Any], reason: str) -> ValueError:
    return ValueError(
        f"{name}'s coordinates {labels} cannot be kept, since {reason}; "
        f"pass {name}.drop_vars({labels})"
    )


def _moved(name: str, coords: Any, dim: Any, positions: Positions) -> Any:
    first, step, size = positions
    last = first + (size - 1) * step
    if first.denominator == step.denominator == 1 and first >= 0 and last < coords.sizes[dim]:
        return coords.isel({dim: slice(int(first), int(last) + 1, int(step))})
    labels, moved = _along(coords, dim), {}
    if coords.sizes[dim] == 1:
        raise _cannot_follow(name, labels, f"the one cell along {dim!r} gives no spacing")
    for label in labels:
        old = coords.variables[label]
        try:
            values = _interpolated(old.data, old.get_axis_num(dim), positions)
        except TypeError:
            reason = f"the result's cells lie between or beyond those along {dim!r}"
            raise _cannot_follow(name, [label], f"they are not numbers, and {reason}") from None
        moved[label] = old.dims, values, old.attrs
    return coords.drop_vars(labels).assign_coords(moved)


def _interpolated(values: Any, axis: int, positions: Positions) -> Any:
    """Linearly, and beyond the ends too. It works in whole numbers, to keep times exact."""
    first, step, size = positions
    parts, cells = math.lcm(first.denominator, step.denominator), values.shape[axis]
    places = int(first * parts) + int(step * parts) * np.arange(size)  # in parts of a cell
    anchors = np.clip(places // parts, 0, cells - 1)
    offsets = places - anchors * parts
    # A cell that is hit is its own neighbour, so that a NaN beside it does not spread.
    toward = np.where(anchors + 1 < cells, 1, -1) * (offsets != 0)
    shares = (offsets * toward).reshape(-1, *[1] * (values.ndim - 1 - axis))

    values = values.astype(_holding_parts(values.dtype, parts))
    start, end = (values[(slice(None),) * axis + (at,)] for at in (anchors, anchors + toward))
    change = (end - start) * shares
    return (start + (change if parts == 1 else change / parts)).astype(values.dtype)


def _holding_parts(dtype: Any, parts: int) -> Any:
    """A type for values between and beyond those of `dtype`."""
    if dtype.kind == "O" and not isinstance(dtype, np.dtype):
        raise TypeError("pandas' periods, intervals and categories have nothing between them")
    if dtype.kind in "iu":
        return np.int64 if parts == 1 else np.float64
    if dtype.kind in "mM" and parts > 1 and isinstance(dtype, np.dtype):
        return np.promote_types(dtype, f"{dtype.kind}8[us]")
    return dtype
