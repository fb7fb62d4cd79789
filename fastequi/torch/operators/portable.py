"""The operators in PyTorch's own functions: for ONNX, and for what ours do not differentiate.

Sizes are only ever counted from an end, so that an exported graph serves other sizes too.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.rules import padding
from ..internals import fixed, sizes
from .window import WindowParams

_CONSTANT = "zeros", "constant"


def lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def _widths(axis: int, before: Any, after: Any) -> tuple[Any, ...]:
    return (0, 0, before, after) if axis == 2 else (before, after, 0, 0)


def _part(x: Tensor, axis: int, start: Any, stop: Any) -> Tensor:
    return x[:, :, start:stop] if axis == 2 else x[:, :, :, start:stop]


def _cell(x: Tensor, axis: int, index: int) -> Tensor:
    return _part(x, axis, index, index + 1 or None)


def _source(position: int, size: int, mode: str) -> int:
    """The cell that padding copies to `position`, counted from the end that it is taken from."""
    index = padding.source_index(position, size, padding.mode_number(mode))
    return index - size if (position >= size) != (mode == "circular") else index


def _pad_axis(x: Tensor, axis: int, before: int, after: int, mode: str, fill: Any) -> Tensor:
    size = sizes(x)[axis]
    if mode in _CONSTANT:
        return functional.pad(x, _widths(axis, before, after), value=fill)
    if mode in ("reflect", "replicate") and max(before, after) < size and x.is_floating_point():
        return functional.pad(x, _widths(axis, before, after), mode)
    if mode == "circular" and max(before, after) <= size:
        head = [_part(x, axis, -before, None)] if before else []
        return torch.cat([*head, x, *([_part(x, axis, None, after)] if after else [])], axis)

    def source(position: int) -> Tensor:
        return _cell(x, axis, _source(position, size, mode))

    ahead, behind = range(-before, 0), range(size, size + after)
    return torch.cat([*map(source, ahead), x, *map(source, behind)], axis)


def pad(x: Tensor, window: WindowParams) -> Tensor:
    for axis, mode in enumerate(window.modes):
        before, after = window.padding[2 * axis : 2 * axis + 2]
        if before or after:
            fill = window.fill if mode == "constant" else 0
            x = _pad_axis(x, 2 + axis, before, after, mode, fill)
    return x


def _natively_padded(window: WindowParams) -> tuple[int, int] | None:
    top, bottom, left, right = window.padding
    is_constant = window.row_mode in _CONSTANT and window.column_mode in _CONSTANT
    return (top, left) if is_constant and (top, left) == (bottom, right) else None


def conv2d(x: Tensor, weight: Tensor, bias: Any, window: WindowParams) -> Tensor:
    widths = None if window.fill else _natively_padded(window)
    weight, bias = weight.to(x.dtype), bias if bias is None else bias.to(x.dtype)
    options = window.stride, widths or 0, window.dilation, window.groups
    return functional.conv2d(x if widths else pad(x, window), weight, bias, *options)


def activated(x: Tensor, activation: str | None, slope: float) -> Tensor:
    if activation == "leaky_relu":
        return functional.leaky_relu(x, slope)
    return getattr(functional, activation)(x) if activation else x


def _fold_axis(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    """The transpose of padding: each margin is added to the cells that it would have copied."""
    inside = _part(x, axis, before, -after or None)
    size = sizes(inside)[axis]
    if mode in _CONSTANT:
        return inside
    for position in (*range(-before, 0), *range(size, size + after)):
        cell = _cell(x, axis, position + before if position < 0 else position - size - after)
        index, last = _source(position, size, mode), inside.shape[axis] - 1
        ahead = index if index >= 0 else last + 1 + index
        inside = inside + functional.pad(cell, _widths(axis, ahead, last - ahead))
    return inside


def conv_transpose2d(
    y: Tensor, weight: Tensor, bias: Any, size: Any, window: WindowParams
) -> Tensor:
    x = functional.conv_transpose2d(
        y, weight.to(y.dtype), None, window.stride, 0, 0, window.groups, window.dilation
    )
    top, bottom, left, right = window.padding
    rows, columns = fixed(
        (size[0] + top + bottom - sizes(x)[2], size[1] + left + right - sizes(x)[3])
    )
    if rows or columns:  # no window reaches them
        x = functional.pad(x, (0, columns, 0, rows))
    x = _fold_axis(x, 3, left, right, window.column_mode)
    x = _fold_axis(x, 2, top, bottom, window.row_mode)
    return x if bias is None else x + bias.to(x.dtype)[:, None, None]


def max_pool2d(x: Tensor, kernel: tuple[int, ...], window: WindowParams) -> Tensor:
    widths = _natively_padded(window)
    x = x if widths else pad(x, window._replace(fill=lowest(x.dtype)))
    return functional.max_pool2d(x, kernel, window.stride, widths or 0, window.dilation)
