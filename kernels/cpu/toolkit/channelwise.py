"""What the toolkit's kernels share."""

from typing import Any

from ...ir.trace import Value, select
from ...rules.axes import Axes
from ..engine import target
from ..engine.blocks import locate


def fold_lanes(size: int) -> int:
    return min(32, target.lanes(size))


def locate_axes(grid: Any, number: Value) -> tuple[Any, Any]:
    """`locate` for a grid whose groups are channels."""
    at, size = locate(grid, number)
    return Axes(*at[1:]), Axes(*size[1:])


def choose(condition: Value, chosen: Any, otherwise: Any) -> Any:
    """`select` for two sets of strides."""
    return chosen._make(select(condition, *pair) for pair in zip(chosen, otherwise, strict=True))
