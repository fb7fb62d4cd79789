"""The blocks worth trying for an FFT, and the tile that holds each."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...problem.convolution import Problem
from ...problem.geometry import Slide, ceil_div
from .transforms import ODD_FACTORS, Points, radices, rounding_units

_ODD_PARTS = sorted({a * b for a in ODD_FACTORS for b in ODD_FACTORS})
_ASPECTS = 0.6, 0.8, 1, 1.25, 1.6  # of a tile, over that of the kernel
# A tile's cells, over the kernel's. The first are tried whatever memory they take.
_FEW_KERNELS, _MANY_KERNELS = 4, 64
_SMALL_TILE = 1 << 16  # cells, which are tried however small the kernel


class Axis(NamedTuple):
    """One phase of a slide, which has no dilation left."""

    taps: int
    stride: int
    outputs: int
    spacing: int  # between those outputs, among all the slide's

    def cells(self, outputs: int) -> int:
        return (outputs - 1) * self.stride + self.taps

    def side(self, cells: int) -> int:
        """The outputs in each of the fewest equal blocks that read at most `cells`, or 0."""
        most = (cells - self.taps) // self.stride + 1
        return ceil_div(self.outputs, ceil_div(self.outputs, most)) if most > 0 else 0


def axis_of(slide: Slide) -> Axis:
    dilation = slide.dilation if slide.taps > 1 else 1
    common = math.gcd(slide.stride, dilation)
    spacing = dilation // common
    return Axis(slide.taps, slide.stride // common, ceil_div(slide.outputs, spacing), spacing)


def order_of(problem: Problem) -> int:
    """As a slice's step through (rows, columns): -1 if the kernel is one column, laid as a row."""
    return -1 if problem.columns.taps == 1 else 1


@functools.cache
def _points_of(cells: int, lanes: int) -> Points | None:
    """The shape of a tile that takes the fewest passes, over the shortest strips."""
    lengths = [odd * lanes << power for odd in ODD_FACTORS for power in range(cells.bit_length())]
    shapes = [(cells // (2 * n), n) for n in lengths if cells / (2 * n) in lengths]

    def rank(points: Points) -> tuple[float, ...]:
        passes = sum(len(radices(n)) for n in points)
        longest = max(points[0], 2 * points[1])  # a strip of rows has its twiddles beside it
        return passes + max(0, math.log2(longest / 512)), longest, sum(map(rounding_units, points))

    return min(shapes, key=rank, default=None)


@functools.lru_cache(256)
def tiles(least: int, most: int, lanes: int) -> list[Points]:
    """The tiles from `least` cells up to the first that has `most`."""
    found = []
    powers = range(max(least, most).bit_length() + 2 * lanes.bit_length() + 1)
    for cells in sorted(odd << power for odd, power in itertools.product(_ODD_PARTS, powers)):
        if cells >= least and (points := _points_of(cells, lanes)):
            found.append(points)
            if cells >= most:
                break
    return found


def _blocks(rows: Axis, columns: Axis, cells: int, least_rows: int) -> Iterator[tuple[int, int]]:
    """Sides of blocks that fill a tile well."""
    ideal = math.sqrt(cells * columns.taps / rows.taps)
    heights = [rows.cells(least_rows), *(cells / (ideal * aspect) for aspect in _ASPECTS)]
    for height in (*heights, rows.cells(rows.outputs)):
        height = min(max(height, heights[0]), rows.cells(rows.outputs), cells / columns.taps)
        if (width := columns.side(int(cells / height))) and height >= heights[0]:
            yield rows.side(cells // columns.cells(width)), width


def tilings(
    problem: Problem, most_cells: int, lanes: int
) -> Iterator[tuple[Points, tuple[int, ...]]]:
    """Tiles from the smallest on, each with the rows and columns of its largest block."""
    order = order_of(problem)
    rows, columns = map(axis_of, problem.slides[::order])
    # A turned block spans several columns of x, which share their cache lines.
    least_rows = min(rows.outputs, lanes) if order < 0 else 1
    least = rows.cells(least_rows) * columns.taps
    most = max(min(most_cells, max(_MANY_KERNELS * least, _SMALL_TILE)), _FEW_KERNELS * least)
    most = min(most, rows.cells(rows.outputs) * columns.cells(columns.outputs))
    for points in tiles(max(min(3 * least // 2, most), most // 16), most, lanes):
        blocks = _blocks(rows, columns, 2 * math.prod(points), least_rows)
        yield points, max(blocks, key=math.prod)[::order]
