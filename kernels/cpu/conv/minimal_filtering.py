"""Winograd's minimal filtering, F(m, r): m outputs of r taps from m + r - 1 products.

    y = output @ ((weight @ g) * (input @ d))

The three matrices evaluate polynomials at a few points and at infinity, and interpolate.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from numpy.typing import NDArray

from ...ir.trace import Value, fma

Matrix = NDArray[np.float64]

# By number of products, the sixteenths with the least `gain`. Opposite points share arithmetic.
_POINTS = {
    1: (),
    3: (1, -1),
    4: (0, 1, -1),
    5: (0.4375, -0.4375, 1.25, -1.25),
    6: (0, 0.6875, -0.6875, 1.5, -1.5),
    7: (0.375, -0.375, 0.875, -0.875, 1.625, -1.625),
    8: (0, 0.5625, -0.5625, 1, -1, 1.75, -1.75),
}
MOST_PRODUCTS = max(_POINTS)


class Filtering(NamedTuple):
    outputs: int
    taps: int

    @property
    def products(self) -> int:
        return self.outputs + self.taps - 1


class Matrices(NamedTuple):
    input: Matrix
    weight: Matrix
    output: Matrix


@functools.cache
def matrices(filtering: Filtering) -> Matrices:
    points = np.array(_POINTS[filtering.products], float)

    def powers(count: int) -> Matrix:
        return np.vstack([points[:, None] ** np.arange(count), np.eye(count)[-1]])

    others = [np.delete(points, j) for j in range(len(points))]
    scales = [np.prod(point - rest) for point, rest in zip(points, others, strict=True)]
    inputs = [*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(points)]
    weights = powers(filtering.taps) / np.append(scales, 1)[:, None]
    return Matrices(np.array(inputs), weights, powers(filtering.outputs).T)


@functools.cache
def gain(filtering: Filtering) -> float:
    """How much the variance of the rounding error grows along one axis, at the worst output."""
    inputs, weights, outputs = (matrix**2 for matrix in matrices(filtering))
    return float((outputs @ (inputs.sum(1) * weights.sum(1))).max() / filtering.taps)


def _dot(coefficients: Matrix, values: Sequence[Value]) -> Value:
    terms = [(float(c), value) for c, value in zip(coefficients, values, strict=True) if c]
    (scale, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if scale == 1 else total * scale
    for coefficient, value in rest:
        total = total + value if coefficient == 1 else fma(value, coefficient, total)
    return total


def _opposed(a: Matrix, b: Matrix) -> bool:
    """Whether some entries are equal and all the others opposite."""
    return np.array_equal(abs(a), abs(b)) and bool((a * b > 0).any() and (a * b < 0).any())


def _product(matrix: Matrix, vector: Sequence[Value]) -> list[Value]:
    """`matrix @ vector`, computing the even and odd parts of opposite points once."""
    matrix, values = matrix.copy(), list(vector)
    for j in range(len(values) - 1):
        a, b = matrix[:, j], matrix[:, j + 1]
        if len(matrix) < len(values) and _opposed(a, b):
            values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
            a[:], b[:] = (a + b) / 2, (a - b) / 2
    results: list[Value] = []
    while len(results) < len(matrix):
        a, b = matrix[len(results)], matrix[min(len(results) + 1, len(matrix) - 1)]
        if _opposed(a, b):
            odd = (a - b) / 2
            scale = float(odd[np.flatnonzero(odd)[-1]])
            scale = scale if np.array_equal((odd / scale).astype("f4") * scale, odd) else 1
            even_part, odd_part = _dot((a + b) / 2, values), _dot(odd / scale, values)
            results += fma(odd_part, scale, even_part), fma(odd_part, -scale, even_part)
        else:
            results.append(_dot(a, values))
    return results


def transform(
    down: Matrix, across: Matrix, read: Callable[[int, int], Value]
) -> Iterator[list[Value]]:
    """The rows of `down @ tile @ across.T`, where `read(i, j)` gives the tile's entries."""
    columns = [
        _product(down, [read(i, j) for i in range(down.shape[1])]) for j in range(across.shape[1])
    ]
    for row in zip(*columns, strict=True):
        yield _product(across, row)
