"""Each function's `Filter`, from the input's rank and the arguments as they were given."""

import math
import numbers
import operator
from typing import Any

import numpy as np

from ..problem.arrays import Array
from ..problem.dtypes import DType
from .arguments import (
    cells_before,
    for_each,
    number,
    one_axis,
    padding_mode,
    several_axes,
    supported,
)
from .terms import Filter, Line, Term, general, separable

_LEAST_SIGMA = 1e-15  # SciPy leaves an axis alone up to this


def _weights(content: bytes, shape: tuple[int, ...], dtype: DType, flips: bool) -> Array:
    """As a correlation's. SciPy conjugates those of `correlate`, and not those of `convolve`."""
    weights = np.frombuffer(content, supported("weights", dtype)).reshape(shape)
    weights = weights.astype(complex if dtype.kind == "c" else float)
    return np.array(np.flip(weights) if flips else weights.conj(), order="C")


def _before(taps: int, origin: Any, flips: bool) -> int:
    before = cells_before(taps, origin)
    return taps - 1 - before if flips else before


def correlation(
    ndim: int,
    cval: complex,
    content: bytes,
    shape: tuple[int, ...],
    dtype: DType,
    flips: bool,
    mode: Any,
    origin: Any,
    axes: Any,
) -> Filter:
    axes = several_axes(axes, ndim)
    if 0 in shape:
        raise RuntimeError(f"weights of shape {shape} are empty")
    if len(shape) != len(axes):
        raise RuntimeError(
            f"weights.ndim ({len(shape)}) must match len(axes) ({len(axes)}); name the axes to "
            "filter with axes=, or give the weights axes of length 1"
        )
    if not isinstance(mode, str) and np.iterable(mode):
        raise RuntimeError(f"convolve and correlate take one mode for all axes, got {mode!r}")
    # As in SciPy, the weights' axes are in the input's order, however `axes` lists them.
    others = tuple(axis for axis in range(max(ndim, 1)) if axis not in axes)
    weights = np.expand_dims(_weights(content, shape, dtype, flips), others)
    origins = _by_axis("origin", origin, axes, ndim) or [0]
    befores = [_before(*each, flips) for each in zip(weights.shape, origins, strict=True)]
    return Filter((general(weights, befores, [padding_mode(mode)] * weights.ndim, cval),))


def _by_axis(name: str, value: Any, axes: list[int], ndim: int) -> list[Any]:
    """A value for each axis, and 0 outside `axes`. SciPy ignores the order of a full list."""
    values = for_each(name, value, len(axes))
    given = dict(zip(axes if len(axes) < ndim else range(ndim), values, strict=True))
    return [given.get(axis, 0) for axis in range(ndim)]


def correlation1d(
    ndim: int,
    cval: complex,
    content: bytes,
    shape: tuple[int, ...],
    dtype: DType,
    flips: bool,
    mode: Any,
    origin: Any,
    axis: Any,
) -> Filter:
    if len(shape) != 1 or 0 in shape:
        raise RuntimeError(f"weights must have one axis and at least one value, got shape {shape}")
    weights, before = _weights(content, shape, dtype, flips), _before(shape[0], origin, flips)
    return _in_turn(ndim, [Line(one_axis(axis, ndim), weights, before, padding_mode(mode))], cval)


def _in_turn(ndim: int, lines: list[Line], cval: complex) -> Filter:
    """A lone number is filtered as an array of one."""
    return Filter((separable(max(ndim, 1), lines, cval),))


def _gaussian_line(
    axis: int, sigma: float, order: Any, mode: Any, truncate: Any, radius: Any
) -> Line:
    if not 0 < sigma < math.inf:
        raise ValueError(f"sigma must be positive and finite, got {sigma}")
    if operator.index(order) < 0:
        raise ValueError(f"order must be 0 or more, got {order}")
    if radius is None:
        reach = number("truncate", truncate) * sigma + 0.5
        if not -1 < reach < math.inf:
            raise ValueError(f"truncate must be finite and not negative, got {truncate}")
        radius = int(reach)
    if not isinstance(radius, numbers.Integral) or radius < 0:
        raise ValueError(f"radius must be an integer of 0 or more, got {radius!r}")
    radius = int(radius)
    t = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-0.5 * t * t)
    # Mirrored for a correlation, the nth derivative is the bell times a Hermite polynomial.
    lower, hermite = np.zeros_like(t), np.ones_like(t)
    for n in range(order):
        lower, hermite = hermite, t * hermite - n * lower
    return Line(axis, hermite / sigma**order * (bell / bell.sum()), radius, padding_mode(mode))


def gaussian1d(
    ndim: int, cval: complex, sigma: Any, axis: Any, order: Any, mode: Any, *extent: Any
) -> Filter:
    """`extent` is `truncate` and `radius`."""
    line = _gaussian_line(one_axis(axis, ndim), number("sigma", sigma), order, mode, *extent)
    return _in_turn(ndim, [line], cval)


def gaussian(
    ndim: int,
    cval: complex,
    sigma: Any,
    order: Any,
    mode: Any,
    truncate: Any,
    radius: Any,
    axes: Any,
) -> Filter:
    axes = several_axes(axes, ndim)
    sigmas = [number("sigma", each) for each in for_each("sigma", sigma, len(axes))]
    orders, modes = for_each("order", order, len(axes)), for_each("mode", mode, len(axes))
    radii = for_each("radius", radius, len(axes))
    lines = [
        _gaussian_line(axis, sigmas[n], orders[n], modes[n], truncate, radii[n])
        for n, axis in enumerate(axes)
        if not sigmas[n] <= _LEAST_SIGMA  # a NaN goes on, to be refused
    ]
    return _in_turn(ndim, lines, cval)


def gaussian_derivatives(
    ndim: int,
    cval: complex,
    order: int,
    sigma: Any,
    mode: Any,
    truncate: Any,
    radius: Any,
    axes: Any,
) -> Filter:
    """The gradient's magnitude for an `order` of 1, and the Laplacian for 2.

    As in SciPy, each derivative takes its own axis's mode on every axis, and the gradient also
    smooths the axes that are not in `axes`.
    """
    axes = several_axes(axes, ndim)
    if order == 2:
        sigma = _by_axis("sigma", sigma, axes, ndim)
    terms: list[Term] = []
    for axis, own_mode in zip(axes, for_each("mode", mode, len(axes)), strict=True):
        orders = [order * (each == axis) for each in range(ndim)]
        terms += gaussian(ndim, cval, sigma, orders, own_mode, truncate, radius, None).terms
    return Filter(tuple(terms), order == 1) if terms else _in_turn(ndim, [], cval)


def _box_line(axis: int, size: int, mode: Any, origin: Any) -> Line:
    return Line(axis, np.full(size, 1 / size), cells_before(size, origin), padding_mode(mode))


def uniform1d(ndim: int, cval: complex, size: Any, axis: Any, mode: Any, origin: Any) -> Filter:
    axis = one_axis(axis, ndim)
    if number("size", size) < 1:
        raise RuntimeError(f"size must be at least 1, got {size}")
    return _in_turn(ndim, [_box_line(axis, operator.index(size), mode, origin)], cval)


def uniform(ndim: int, cval: complex, size: Any, mode: Any, origin: Any, axes: Any) -> Filter:
    axes = several_axes(axes, ndim)
    sizes, origins = for_each("size", size, len(axes)), for_each("origin", origin, len(axes))
    modes = for_each("mode", mode, len(axes))
    lines = [
        _box_line(axis, int(sizes[n]), modes[n], origins[n])
        for n, axis in enumerate(axes)
        if number("size", sizes[n]) > 1
    ]
    return _in_turn(ndim, lines, cval)


def edges(ndim: int, cval: complex, middle: int, axis: Any, mode: Any) -> Filter:
    """A difference along `axis`, and the weights 1, `middle`, 1 along every other."""
    axis = one_axis(axis, ndim)
    modes = [padding_mode(each) for each in for_each("mode", mode, ndim)]
    difference = Line(axis, np.array([-1.0, 0, 1]), 1, modes[axis])
    sums = [Line(n, np.array([1.0, middle, 1]), 1, modes[n]) for n in range(ndim) if n != axis]
    return _in_turn(ndim, [difference, *sums], cval)


def laplacian(ndim: int, cval: complex, mode: Any, axes: Any) -> Filter:
    """A five-point stencil for each pair of axes, from the last."""
    axes = several_axes(axes, ndim)
    modes = dict(zip(axes, map(padding_mode, for_each("mode", mode, len(axes))), strict=True))
    terms, left = [], sorted(axes)
    while left:
        left, pair = left[:-2], left[-2:]
        stencil = [[0, 1, 0], [1, -4, 1], [0, 1, 0]] if len(pair) == 2 else [1, -2, 1]
        weights = np.reshape(stencil, [3 if axis in pair else 1 for axis in range(ndim)])
        befores = [taps // 2 for taps in weights.shape]
        all_modes = [modes.get(axis, "constant") for axis in range(ndim)]
        terms.append(general(weights.astype(float), befores, all_modes, cval))
    return Filter(tuple(terms)) if terms else _in_turn(ndim, [], cval)
