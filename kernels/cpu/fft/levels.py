"""Correlate through spectra, to more digits than a float64 holds.

Tail 0 of an array is the array itself, and each further tail is what rounding it to a finer grid
leaves. A *slice* is one tail less the next, so it holds small whole multiples of its grid. *Level*
l is the sum of the correlations of slice i of x with slice l - i of the kernel. It lies on a grid
that is coarser than the FFT's error, so rounding recovers it exactly. The last level takes all the
rest, which is tiny, and only it keeps an error. With one level, this is the plain FFT.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...ir.layout import Address
from ...ir.trace import FLOATS, Cell, Value, branches, constant, fma, llvm, loop, select, when
from ..engine import target
from ..engine.compiler import traced_routine
from ..engine.interrupts import checkpoint
from ..engine.memory import load, store
from ..engine.records import load_record
from ..engine.target import LINE_BYTES, VECTOR_BYTES
from . import fourier
from .fourier import POINT_BYTES, Complex, Lines, Tile, load_point, store_point
from .survey import sum_of_lanes, wide

MOST_LEVELS = 5


class Grids(NamedTuple):
    """Floats in these records are the bits of a float64."""

    levels: int
    coarsest: int
    ratio: int  # of each grid to the one before


class Tails(NamedTuple):
    tile: Address
    source: Address
    limit: int  # magnitudes from here on, and NaNs, count as zero
    is_absolute: int  # whether to take the values' distances from `centre`
    centre: int
    grids: Grids
    spectra: Address  # one for each tail
    squares: Address  # a float64 to add to, for each tail
    strips: Address  # room for one of columns for each level
    watch: Address


class Product(NamedTuple):
    tile: Address
    levels: int
    inputs: int
    x: Address  # the first channel's tails
    weights: Address
    channel_bytes: int
    is_fresh: int  # whether x's rows are still to be transformed
    product: Address  # a spectrum for each level, which may take the place of x's
    watch: Address


class Levels(NamedTuple):
    tile: Address
    product: Address
    grids: Grids
    last_grid: int  # of the last level; 0 if it is not to be rounded
    scale: int
    bias: int  # for a single level that is not rounded
    rows: int  # of the tile, that hold outputs
    head: Address  # each output is head + tail. A single level has only a tail
    tail: Address
    strips: Address  # room for one of columns for each level
    watch: Address


def _level_counts(levels: Value, size: int) -> Iterator[int]:
    """Trace a body for each number of levels that there may be."""
    for count in range(1, MOST_LEVELS + 1 if size == 8 else 2):
        with when(levels.equals(count)):
            yield count


def _rounded(values: Value, grid: Value, scale: Any = 1) -> Value:
    return llvm("rint", values * (grid.like(scale) / grid)) * grid


@traced_routine(Tails)
def transform_tails(job: Any, size: int) -> None:
    """The first half of the transforms of one channel's tails."""
    tile, real, lanes = load_record(job.tile, Tile), FLOATS[size], target.lanes(size)
    whole, strip = job.strips, job.strips + tile.down.points * POINT_BYTES
    limit, pitch = job.limit.as_float().cast("fptrunc", real), tile.across.points * size
    centre = job.centre.as_float().cast("fptrunc", real)

    def fill(into: Value, level: Any, read: Callable[[Value, int], Value]) -> None:
        squares = [Cell(constant(0, real, lanes)) for _ in range(2)]
        for row in loop(0, tile.down.points):
            for part, own in enumerate(squares):
                values = read(row, part)
                own.value = fma(values, values, own.value)
                store(into + row * POINT_BYTES + part * VECTOR_BYTES, values)
        more, at = wide(sum_of_lanes(squares[0].value + squares[1].value)), job.squares + 8 * level
        store(at, load(at, more.element) + more)

    def kept(is_absolute: bool, row: Value, part: int) -> Value:
        values = load(
            job.source + (row + part * tile.down.points) * pitch + column * size, real, lanes
        )
        values = select(abs(values) < limit, values, 0)
        return abs(values - centre) if is_absolute else values

    def tail(row: Value, part: int) -> Value:
        values = load(whole + row * POINT_BYTES + part * VECTOR_BYTES, real, lanes)
        return values - _rounded(values, coarse)

    for column in loop(0, tile.across.points, lanes):
        checkpoint(job.watch)
        for is_absolute in branches(job.is_absolute > 0) if size == 8 else [False]:
            fill(whole, 0, functools.partial(kept, is_absolute))
        later = Lines(job.source + column * size + LINE_BYTES, tile.real_columns)
        grid = Cell(job.grids.coarsest.as_float())
        for level in loop(1, job.grids.levels) if size == 8 else ():
            coarse = grid.value
            fill(strip, level, tail)
            spectrum = job.spectra + level * tile.spectrum_bytes
            fourier.transform_columns(tile, strip, spectrum, column, size)
            grid.value *= job.grids.ratio.as_float()
        fourier.transform_columns(tile, whole, job.spectra, column, size, later)


def _level_products(x: list[Complex], weights: list[Complex]) -> list[Complex]:
    """The levels at one frequency, from the tails there."""

    def slices(tails: list[Complex]) -> list[Complex]:
        return [*(a.plus(b, 2) for a, b in itertools.pairwise(tails)), tails[-1]]

    def level(x: list[Complex], weights: list[Complex]) -> Complex:
        first, *others = zip(x, weights[::-1], strict=True)
        total = first[0].times(first[1].conjugate())  # conjugated, for a correlation
        for a, b in others:
            total = total.plus_times(a, b.conjugate())
        return total

    x, sliced = slices(x), slices(weights)
    return [*(level(x[:n], sliced[:n]) for n in range(1, len(x))), level(x, weights)]


@traced_routine(Product)
def multiply(job: Any, size: int) -> None:
    """Finish the transforms, multiply and start back, one strip at a time while it is in cache."""
    tile = load_record(job.tile, Tile)

    def add_channel(rows: Value, channel: Value, levels: int, is_first: bool) -> None:
        for point in loop(rows, rows + tile.across.points * POINT_BYTES, POINT_BYTES):
            places = [point + level * tile.spectrum_bytes for level in range(levels)]
            x, weights = (
                [load_point(first + channel + place, size) for place in places]
                for first in (job.x, job.weights)
            )
            for place, term in zip(places, _level_products(x, weights), strict=True):
                at = job.product + place
                store_point(at, term if is_first else load_point(at, size).plus(term))

    for rows in loop(0, tile.spectrum_bytes, tile.strip_bytes):
        for channel in loop(0, job.inputs * job.channel_bytes, job.channel_bytes):
            checkpoint(job.watch)
            for level in loop(0, job.levels * job.is_fresh):
                own = channel + level * tile.spectrum_bytes
                ahead = job.weights + own + rows, job.x + own + rows + tile.strip_bytes
                fourier.transform_rows(tile, job.x + own, rows, ahead=ahead)
            for levels in _level_counts(job.levels, size):
                for is_first in branches(channel.equals(0)):
                    add_channel(rows, channel, levels, is_first)
        for level in loop(0, job.levels):
            product = job.product + level * tile.spectrum_bytes
            ahead = tuple(
                first + rows + tile.strip_bytes for first in (tile.across.twiddles, product)
            )
            fourier.transform_rows(tile, product, rows, inverse=True, ahead=ahead)


def _two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """a + b, and exactly what its rounding lost."""
    rough = a + b
    added = rough - a
    return rough, (a - (rough - added)) + (b - added)


@traced_routine(Levels)
def add_levels(job: Any, size: int) -> None:
    """The second half of the inverse transforms, and their sum."""
    tile, real, lanes = load_record(job.tile, Tile), FLOATS[size], target.lanes(size)
    scale, bias, last_grid = (
        bits.as_float().cast("fptrunc", real) for bits in (job.scale, job.bias, job.last_grid)
    )
    strip_bytes, last = tile.down.points * POINT_BYTES, job.grids.levels - 1

    def add(column: Value, levels: int, rounds: bool) -> None:
        grids = [job.grids.coarsest.as_float()]
        while len(grids) < levels - 1:
            grids.append(grids[-1] * job.grids.ratio.as_float())
        for row, at in fourier.strip_rows(tile, job.rows):
            *leading, rest = (
                load(job.strips + at + i * strip_bytes, real, lanes) for i in range(levels)
            )
            tail = _rounded(rest, last_grid, scale) if rounds else fma(rest, scale, bias)
            to = (row * tile.across.points + column) * size
            if leading:
                head, *others = map(functools.partial(_rounded, scale=scale), leading, grids)
                for other in others:
                    head, lost = _two_sum(head, other)
                    tail += lost
                store(job.head + to, head)
            store(job.tail + to, tail)

    for column in loop(0, tile.across.points, lanes):
        checkpoint(job.watch)
        for level in loop(0, job.grids.levels):
            spectrum = job.product + level * tile.spectrum_bytes
            following = select(
                level < last, spectrum + tile.spectrum_bytes, job.product + lanes * POINT_BYTES
            )
            sums = select(level < last, job.head, job.tail) + column * size
            sooner = Lines(sums, select(level >= last - 1, tile.real_columns, 0))
            later = Lines(following + column * POINT_BYTES, tile.spectrum_columns)
            strip = job.strips + level * strip_bytes
            fourier.invert_columns(tile, strip, spectrum, column, size, sooner, later)
        for levels in _level_counts(job.grids.levels, size):
            for rounds in branches(last_grid > 0) if size == 8 else [False]:
                add(column, levels, rounds)
