"""The sizes, passes and twiddle factors of the Fourier transforms, and their error bound."""

import functools

import numpy as np
from numpy.typing import NDArray

from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import LINE_BYTES
from ...kernels.cpu.fft import fourier
from ...kernels.cpu.fft.fourier import POINT_BYTES, RADICES, Pass, Tile, Transform
from ...problem.dtypes import DType

ODD_FACTORS = 1, 3, 5  # a transform's length is one of these times a power of two
# Errors in unit roundoffs. Twiddles are made in long doubles, which may be no wider than a float64.
_BUTTERFLY_UNITS = {2: 1, 4: 2, 8: 5, 3: 9, 5: 15}
_PRODUCT_UNITS = 2
TWIDDLE_UNITS = 1 if np.finfo(np.longdouble).nmant >= 63 else 3

Points = tuple[int, int]  # a tile's complex rows, each of which holds two real ones, and columns


@functools.cache
def radices(points: int) -> tuple[int, ...]:
    """The fewest passes, those of radix 8 last."""
    if points == 1:
        return ()
    ways = [(*radices(points // radix), radix) for radix in RADICES if points % radix == 0]
    return min(ways, key=lambda way: (len(way), way.count(2)))


@functools.cache
def rounding_units(points: int) -> int:
    """A bound on a transform's relative error, in unit roundoffs; see docs/large-kernels.md."""
    return sum(
        _BUTTERFLY_UNITS[radix] + _PRODUCT_UNITS + TWIDDLE_UNITS for radix in radices(points)
    )


def strip_bytes(points: Points) -> int:
    return (points[1] + 1) * POINT_BYTES  # one more, to spread the strips over the cache's sets


def spectrum_bytes(points: Points, size: int) -> int:
    return points[0] // target.lanes(size) * strip_bytes(points)


def _roots(numerators: NDArray[np.int64], denominator: int) -> NDArray[np.complex128]:
    """exp(2*pi*i * n/d), from angles of at most an eighth of a turn, where they are accurate."""
    quarters = (8 * numerators + denominator) // (2 * denominator)
    quarter_turn = 2 * np.arctan(np.longdouble(1))
    angles = quarter_turn * (4 * numerators - quarters * denominator) / denominator
    nearby = np.cos(angles).astype(float) + 1j * np.sin(angles).astype(float)
    roots: NDArray[np.complex128] = np.array([1, 1j, -1, -1j])[quarters % 4] * nearby
    return roots


def _twiddles(
    points: int, numerators: NDArray[np.int64], denominator: int
) -> tuple[NDArray[np.complex128], NDArray[np.int64]]:
    """For polynomials modulo z**points - c, with each c as a fraction of a turn.

    Returns a row of twiddles for each, and the numerators of all the roots that they end at.
    """
    twiddles, count = [], len(numerators)
    for radix in radices(points):
        powers = np.outer(numerators, np.arange(1, radix))
        twiddles.append(_roots(powers, denominator * radix).reshape(count, -1))
        numerators = np.add.outer(numerators, denominator * np.arange(radix)).ravel()
        denominator *= radix
    return np.hstack(twiddles), numerators


def _aligned(values: NDArray[np.float64], dtype: DType) -> NDArray[np.int64]:
    """A table that starts at a cache line."""
    room = np.empty(values.size * dtype.itemsize + LINE_BYTES, np.uint8)
    table = room[-room.ctypes.data % LINE_BYTES :][: values.size * dtype.itemsize]
    table.view(dtype).reshape(values.shape)[...] = values
    return table.view(np.int64)


def routines(size: int) -> list[list[int]]:
    """The forward and the inverse transform, down columns and along rows."""
    both = False, True
    return [[fourier.transform(size, inverse, along) for inverse in both] for along in both]


def tile(tables: Tables, points: Points, dtype: DType, prefetches: bool = False) -> Tile:
    (rows, columns), lanes = points, target.lanes(dtype.itemsize)
    down, ends = _twiddles(rows, np.array([1]), 4)
    across = np.pad(_twiddles(columns, ends, 4 * rows)[0], ((0, 0), (0, 2)))  # as long as a strip
    by_lane = across.view(np.float64).reshape(-1, lanes, 2 * columns + 2).transpose(0, 2, 1)

    def transform(length: int, twiddles: NDArray[np.float64], both: list[int]) -> Transform:
        passes, remainders = [], 1
        for radix in radices(length):
            passes.append(Pass(radix, length // remainders // radix * POINT_BYTES, remainders - 1))
            remainders *= radix
        return Transform(
            points=length,
            passes=tables.add(passes),
            pass_count=len(passes),
            twiddles=tables.add(_aligned(twiddles, dtype)),
            forward=both[0],
            inverse=both[1],
        )

    first, second = map(
        transform, points, (down.view(np.float64), by_lane), routines(dtype.itemsize)
    )

    def lines(*extents: tuple[int, int]) -> int:
        offsets = functools.reduce(
            np.add.outer, [np.arange(n) * step for n, step in extents]
        ).ravel()
        return tables.add(np.pad(offsets, (0, room - len(offsets)))) if prefetches else 0

    room = max(
        sum(n // r * fourier.lines_per_butterfly(r) for r in radices(n)) + 2 * n for n in points
    )
    return Tile(
        down=first,
        across=second,
        strip_bytes=strip_bytes(points),
        spectrum_bytes=spectrum_bytes(points, dtype.itemsize),
        real_columns=lines((2 * rows, columns * dtype.itemsize)),
        spectrum_columns=lines(
            (rows // lanes, strip_bytes(points)), (lanes * POINT_BYTES // LINE_BYTES, LINE_BYTES)
        ),
        spectrum_rows=lines((columns * POINT_BYTES // LINE_BYTES, LINE_BYTES)),
    )
