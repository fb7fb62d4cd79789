"""The sizes, passes and twiddle factors of the Fourier transforms, and their error bound."""

import functools

import numpy as np
from numpy.typing import NDArray

from ...kernels.cpu.conv import fourier
from ...kernels.cpu.conv.fourier import POINT_BYTES, RADICES, Pass, Tile, Transform
from ...kernels.cpu.engine.records import Tables
from ...problem.dtypes import DType

SIZES = sorted(odd << power for odd in (1, 3, 5) for power in range(1, 14))
_ROUNDING_UNITS = {2: 6, 4: 7, 8: 11, 3: 32, 5: 32}  # for one pass


@functools.cache
def radices(points: int) -> tuple[int, ...]:
    """The fewest passes, those of radix 8 last."""
    if points == 1:
        return ()
    ways = [(*radices(points // radix), radix) for radix in RADICES if points % radix == 0]
    return min(ways, key=lambda way: (len(way), way.count(2)))


def rounding_units(points: int) -> int:
    """A bound on a transform's relative error, in unit roundoffs; see docs/algorithms.md."""
    return sum(_ROUNDING_UNITS[radix] for radix in radices(points))


def _roots(numerators: NDArray[np.int64], denominator: int) -> NDArray[np.complex128]:
    """exp(2*pi*i * n/d), from angles of at most an eighth of a turn, where they are accurate."""
    quarters = (8 * numerators + denominator) // (2 * denominator)
    angles = np.pi / 2 * ((4 * numerators - quarters * denominator) / denominator)
    roots: NDArray[np.complex128] = np.array([1, 1j, -1, -1j])[quarters % 4] * np.exp(1j * angles)
    return roots


def transform(tables: Tables, points: int, quarter_turns: int, dtype: DType) -> Transform:
    """The transform modulo z**points - i**quarter_turns."""
    passes, length = [], points
    numerators, denominator = np.array([quarter_turns]), 4  # each remainder's c, in turns
    for radix in radices(points):
        length //= radix
        roots = _roots(np.outer(numerators, np.arange(1, radix)), denominator * radix)
        parts = roots.view(np.float64).astype(dtype).ravel()
        passes.append(Pass(radix, length * POINT_BYTES, tables.add(parts.view(np.int64))))
        numerators = np.add.outer(numerators, denominator * np.arange(radix)).ravel()
        denominator *= radix
    return Transform(points, tables.add(passes), len(passes))


def tile(tables: Tables, points: tuple[int, int], dtype: DType) -> Tile:
    """For real tiles of twice `points[0]` rows."""
    down, across = (transform(tables, n, c, dtype) for n, c in zip(points, (1, 0), strict=True))
    return Tile(
        down=down,
        across=across,
        strip_bytes=(points[1] + 1) * POINT_BYTES,
        forward=fourier.transform(dtype.itemsize, False),
        inverse=fourier.transform(dtype.itemsize, True),
    )
