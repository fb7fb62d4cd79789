"""The axes of an array, as kernels see them."""

from typing import Any, NamedTuple


class Axes(NamedTuple):
    """One number for each axis: a shape, or strides in bytes."""

    images: int
    channels: int
    rows: int
    columns: int


def offset(index: Any, strides: Any) -> Any:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))
