"""Fourier transforms of real tiles, with a separate sequence in each lane.

A sequence is a polynomial modulo z**n - c. A pass of radix r splits that into the r remainders
modulo z**(n/r) - t*w**k, where t**r = c and w**r = 1. Results stay in the order that this leaves.

A real tile of 2m rows is folded into m complex ones, the lower half imaginary. Along the columns c
is then i, which makes products wrap around with a change of sign; along the rows it is 1.
"""

import cmath
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import FLOATS, Cell, Value, constant, fma, loop, minimum, select, total, when
from ...rules.summation import HUGE
from ..engine import target
from ..engine.compiler import traced_routine
from ..engine.memory import broadcast, load, opaque, store, transpose
from ..engine.records import call_routine, load_record
from ..engine.target import VECTOR_BYTES

RADICES = (8, 5, 4, 3, 2)
POINT_BYTES = 2 * VECTOR_BYTES  # a vector of real parts, then one of imaginary parts


class Pass(NamedTuple):
    radix: int
    leg: int  # bytes between the points of a butterfly
    twiddles: Address  # t, t**2 .. t**(radix - 1) for each remainder


class Transform(NamedTuple):
    points: int
    passes: Address  # the first
    pass_count: int


class Strip(NamedTuple):
    """A vector of sequences."""

    address: Address
    transform: Transform


class Tile(NamedTuple):
    """A spectrum is stored as strips of rows, `strip_bytes` apart, with a row in each lane."""

    down: Transform
    across: Transform
    strip_bytes: int
    forward: Routine  # routines of `Strip`
    inverse: Routine


class Plane(NamedTuple):
    tile: Address
    source: Address
    pitch: int
    rows: int  # the rest of the tile is zeros
    columns: int
    spectrum: Address
    strip: Address  # room for one strip of columns
    sums: Address  # two floats to add to: the finite values' squares, and NaN if there are others


class Complex(NamedTuple):
    real: Value
    imag: Value

    def plus(self, other: "Complex", turns: int = 0) -> "Complex":
        """self + other * i**turns."""
        (a, b), (c, d) = self, other
        if turns % 2:
            return Complex(a - d, b + c) if turns % 4 == 1 else Complex(a + d, b - c)
        return Complex(a + c, b + d) if turns % 4 == 0 else Complex(a - c, b - d)

    def times(self, other: "Complex") -> "Complex":
        (a, b), (c, d) = self, other
        return Complex(fma(a, c, -(b * d)), fma(a, d, b * c))

    def plus_scaled(self, other: "Complex", scale: float) -> "Complex":
        return Complex(fma(other.real, scale, self.real), fma(other.imag, scale, self.imag))

    def swapped(self) -> "Complex":
        return Complex(self.imag, self.real)


def load_point(address: Value, size: int) -> Complex:
    return Complex(
        *(load(address + at, FLOATS[size], target.lanes(size)) for at in (0, VECTOR_BYTES))
    )


def store_point(address: Value, point: Complex) -> None:
    store(address, point.real)
    store(address + VECTOR_BYTES, point.imag)


def _butterfly(points: Sequence[Complex]) -> list[Complex]:
    """result[k] = sum(points[j] * w**(j*k)), with w = exp(2*pi*i / len(points))."""
    n = len(points)
    if n == 1:
        return list(points)
    results = [points[0]] * n
    if n % 2:
        pairs = [
            (j, points[j].plus(points[-j]), points[j].plus(points[-j], 2))
            for j in range(1, n // 2 + 1)
        ]
        for k, pair, _ in pairs:
            results[0] = results[0].plus(pair)
            even, odd = points[0], None
            for j, both, difference in pairs:
                root = cmath.rect(1, 2 * math.pi * (j * k % n) / n)
                even = even.plus_scaled(both, root.real)
                scaled = Complex(difference.real * root.imag, difference.imag * root.imag)
                odd = scaled if odd is None else odd.plus_scaled(difference, root.imag)
            assert odd is not None
            results[k], results[-k] = even.plus(odd, 1), even.plus(odd, 3)
        return results
    for k, (even, odd) in enumerate(
        zip(_butterfly(points[::2]), _butterfly(points[1::2]), strict=True)
    ):
        turns, eighth = divmod(8 * k // n, 2)
        if eighth:  # w**k is (1 + i) or (-1 + i), over the root of two
            odd, scale = odd.plus(odd, 1 + 2 * turns), math.sqrt(0.5) * (-1) ** turns
            results[k], results[k + 4] = even.plus_scaled(odd, scale), even.plus_scaled(odd, -scale)
        else:
            results[k], results[k + n // 2] = even.plus(odd, turns), even.plus(odd, turns + 2)
    return results


@traced_routine(Strip)
def transform(strip: Any, size: int, inverse: bool) -> None:
    """In place. The inverse, which is not scaled, is the same steps backwards on swapped parts."""
    real, lanes, (points, passes, pass_count) = FLOATS[size], target.lanes(size), strip.transform

    def butterfly(first: Value, leg: Value, twiddles: Value, radix: int) -> None:
        def twiddled(values: list[Complex]) -> list[Complex]:
            places = [twiddles + 2 * size * j for j in range(radix - 1)]
            roots = [Complex(*(broadcast(at + i, real, lanes) for i in (0, size))) for at in places]
            return [values[0], *map(Complex.times, values[1:], roots)]

        addresses = [first]
        for _ in range(radix - 1):
            addresses.append(opaque(addresses[-1] + leg))
        values = [load_point(address, size) for address in addresses]
        if inverse:
            values = [v.swapped() for v in twiddled(_butterfly([v.swapped() for v in values]))]
        else:
            values = _butterfly(twiddled(values))
        for address, value in zip(addresses, values, strict=True):
            store_point(address, value)

    for index in loop(0, pass_count):
        step = load_record(passes, Pass, pass_count - 1 - index if inverse else index)
        for radix in RADICES:
            with when(step.radix.equals(radix)):
                twiddles = Cell(step.twiddles)
                for start in loop(
                    strip.address, strip.address + points * POINT_BYTES, radix * step.leg
                ):
                    for first in loop(start, start + step.leg, POINT_BYTES):
                        butterfly(first, step.leg, twiddles.value, radix)
                    twiddles.value += 2 * size * (radix - 1)


def _turn(
    tile: Any, spectrum: Value, column: Value, strip: Value, size: int, into_strip: bool
) -> None:
    """Move a strip of columns into the spectrum's strips of rows, or back."""
    lanes = target.lanes(size)
    for index in loop(0, tile.down.points // lanes):
        for part in loop(0, POINT_BYTES, VECTOR_BYTES):
            source = strip + index * lanes * POINT_BYTES + part
            to = spectrum + index * tile.strip_bytes + column * POINT_BYTES + part
            source, to = (to, source) if into_strip else (source, to)
            square = [load(source + i * POINT_BYTES, FLOATS[size], lanes) for i in range(lanes)]
            for i, vector in enumerate(transpose(square)):
                store(to + i * POINT_BYTES, vector)


@traced_routine(Plane)
def transform_columns(plane: Any, size: int) -> None:
    """The first half of a real plane's transform. NaN and huge values count as zero."""
    real, lanes, tile = FLOATS[size], target.lanes(size), load_record(plane.tile, Tile)
    zero, half = constant(0, real, lanes), tile.down.points
    squares, poison = [Cell(zero), Cell(zero)], [Cell(zero), Cell(zero)]
    for column in loop(0, tile.across.points, lanes):
        for row in loop(0, half):
            for part, at in enumerate((row, row + half)):
                count = select(at < plane.rows, plane.columns - column, 0)
                source = plane.source + minimum(at, plane.rows - 1) * plane.pitch + column * size
                values = load(source, real, lanes, count)
                is_ordinary = abs(values) < HUGE
                poison[part].value = select(is_ordinary, poison[part].value, math.nan)
                values = select(is_ordinary, values, zero)
                squares[part].value = fma(values, values, squares[part].value)
                store(plane.strip + row * POINT_BYTES + part * VECTOR_BYTES, values)
        with when(column < plane.columns):
            call_routine(tile.forward, Strip(plane.strip, tile.down))
        _turn(tile, plane.spectrum, column, plane.strip, size, into_strip=False)
    for at, (upper, lower) in ((plane.sums, squares), (plane.sums + size, poison)):
        both = upper.value + lower.value
        store(at, total([load(at, real), *(both[lane] for lane in range(lanes))]))


def invert_columns(
    tile: Any,
    spectrum: Value,
    strip: Value,
    extent: tuple[Value, Value],
    size: int,
    emit: Callable[[Value, Value, Value], None],
) -> None:
    """The second half of the inverse: `emit(row, column, vector)` over the given extent."""
    rows, columns = extent
    for column in loop(0, columns, target.lanes(size)):
        _turn(tile, spectrum, column, strip, size, into_strip=True)
        call_routine(tile.inverse, Strip(strip, tile.down))
        for part in loop(0, 2):
            first = part * tile.down.points
            for row in loop(0, minimum(tile.down.points, rows - first)):
                at = strip + row * POINT_BYTES + part * VECTOR_BYTES
                emit(first + row, column, load(at, FLOATS[size], target.lanes(size)))
