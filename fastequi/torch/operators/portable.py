"""The operators in PyTorch's own functions: for ONNX, and for what ours do not differentiate.

Sizes are only ever counted from an end, so that an exported graph serves other sizes too.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.rules import padding
from ..internals import fixed, sizes
from .window import Borders, WindowParams

_CONSTANT = "zeros", "constant"


def lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def last_axis_first(widths: Sequence[Any]) -> list[Any]:
    """From a window's order of widths to `F.pad`'s, and back."""
    return [width for at in reversed(range(0, len(widths), 2)) for width in widths[at : at + 2]]


def _widths(x: Tensor, axis: int, before: Any, after: Any) -> tuple[Any, ...]:
    return (0, 0) * (x.dim() - 1 - axis) + (before, after) + (0, 0) * (axis - 2)


def _part(x: Tensor, axis: int, start: Any, stop: Any) -> Tensor:
    return x[(slice(None),) * axis + (slice(start, stop),)]


def _cell(x: Tensor, axis: int, index: int) -> Tensor:
    return _part(x, axis, index, index + 1 or None)


def _source(position: int, size: int, mode: str) -> int:
    """The cell that padding copies to `position`, counted from the end that it is taken from."""
    index = padding.source_index(position, size, padding.mode_number(mode))
    return index - size if (position >= size) != (mode == "circular") else index


def _pad_axis(x: Tensor, axis: int, before: int, after: int, mode: str, fill: Any) -> Tensor:
    size = sizes(x)[axis]
    if mode in _CONSTANT:
        return functional.pad(x, _widths(x, axis, before, after), value=fill)
    if mode in ("reflect", "replicate") and max(before, after) < size and x.is_floating_point():
        return functional.pad(x, _widths(x, axis, before, after), mode)
    if mode == "circular" and max(before, after) <= size:
        head = [_part(x, axis, -before, None)] if before else []
        return torch.cat([*head, x, *([_part(x, axis, None, after)] if after else [])], axis)

    def source(position: int) -> Tensor:
        return _cell(x, axis, _source(position, size, mode))

    ahead, behind = range(-before, 0), range(size, size + after)
    return torch.cat([*map(source, ahead), x, *map(source, behind)], axis)


def pad(x: Tensor, window: WindowParams) -> Tensor:
    for axis in range(2, x.dim()):
        (before, after), (first, last) = window.widths(axis - 2), window.borders(axis - 2)
        if before and after and "/" in window.modes[axis - 2]:  # neither side reads the other's
            margin = _part(_pad_axis(x, axis, 0, after, *last), axis, -after, None)
            x = torch.cat([_pad_axis(x, axis, before, 0, *first), margin], axis)
        elif before or after:
            x = _pad_axis(x, axis, before, after, *(first if before else last))
    return x


def _natively_padded(window: WindowParams) -> tuple[int, ...] | None:
    before, after = window.padding[::2], window.padding[1::2]
    return before if before == after and all([m in _CONSTANT for m in window.modes]) else None


def conv(x: Tensor, weight: Tensor, bias: Any, window: WindowParams) -> Tensor:
    widths = None if window.fill else _natively_padded(window)
    weight, bias = weight.to(x.dtype), bias if bias is None else bias.to(x.dtype)
    options = window.stride, widths or 0, window.dilation, window.groups
    convolve = getattr(functional, f"conv{window.rank}d")
    return convolve(x if widths else pad(x, window), weight, bias, *options)


def activated(x: Tensor, activation: str | None, slope: float) -> Tensor:
    if activation == "leaky_relu":
        return functional.leaky_relu(x, slope)
    return getattr(functional, activation)(x) if activation else x


def _fold_axis(x: Tensor, axis: int, before: int, after: int, borders: Borders) -> Tensor:
    """The transpose of padding: each margin is added to the cells that it would have copied."""
    inside = _part(x, axis, before, -after or None)
    size = sizes(inside)[axis]
    for position in (*range(-before, 0), *range(size, size + after)):
        mode, _ = borders[position >= 0]
        if mode in _CONSTANT:
            continue
        cell = _cell(x, axis, position + before if position < 0 else position - size - after)
        index, last = _source(position, size, mode), inside.shape[axis] - 1
        ahead = index if index >= 0 else last + 1 + index
        inside = inside + functional.pad(cell, _widths(x, axis, ahead, last - ahead))
    return inside


def conv_transpose(y: Tensor, weight: Tensor, bias: Any, size: Any, window: WindowParams) -> Tensor:
    x = getattr(functional, f"conv_transpose{window.rank}d")(
        y, weight.to(y.dtype), None, window.stride, 0, 0, window.groups, window.dilation
    )
    for axis in reversed(range(window.rank)):
        before, after = window.widths(axis)
        if unreached := fixed(before + size[axis] + after - sizes(x)[2 + axis]):
            x = functional.pad(x, _widths(x, 2 + axis, 0, unreached))
        x = _fold_axis(x, 2 + axis, before, after, window.borders(axis))
    return x if bias is None else x + bias.to(x.dtype).reshape(-1, *[1] * window.rank)


def max_pool(x: Tensor, kernel: tuple[int, ...], window: WindowParams) -> Tensor:
    widths = _natively_padded(window)
    x = x if widths else pad(x, window._replace(fill=lowest(x.dtype)))
    pool = getattr(functional, f"max_pool{window.rank}d")
    return pool(x, kernel, window.stride, widths or 0, window.dilation)
