"""Fourier transforms of long real sequences, a vector of short ones at a time.

A sequence is a polynomial modulo z**n - c. A pass of radix r splits that into the r remainders
modulo z**(n/r) - t*w**k, where t**r = c and w**r = 1. Results stay in the order that this leaves.

A real *tile* of 2mn cells is folded into mn complex ones, the second half imaginary. Then c is i,
which makes products wrap around with a change of sign. Laid out as m rows of n, its first passes go
down the columns, with a column in each lane. That leaves each row a remainder with a c of its own,
and the other passes go along the rows, with a row in each lane.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import FLOATS, Cell, Value, constant, fma, loop, minimum, when
from ..engine import target
from ..engine.compiler import traced_routine
from ..engine.memory import broadcast, load, opaque, prefetch, store, transpose
from ..engine.records import call_routine, load_record
from ..engine.target import LINE_BYTES, VECTOR_BYTES

RADICES = (8, 5, 4, 3, 2)[target.REGISTERS < 32 :]  # a butterfly of 8 needs over 16 registers
POINT_BYTES = 2 * VECTOR_BYTES  # a vector of real parts, then one of imaginary parts
# exp(2*pi*i * k/n) for (k, n), to more digits than a float64 holds
_ODD_ROOTS = {
    (1, 3): complex(-0.5, 0.86602540378443864676),
    (1, 5): complex(0.30901699437494742410, 0.95105651629515357212),
    (2, 5): complex(-0.80901699437494742410, 0.58778525229247312917),
}


def lines_per_butterfly(radix: int) -> int:
    """To prefetch from each table, so that three passes cover a strip."""
    return -(-radix * POINT_BYTES // (3 * LINE_BYTES))


class Pass(NamedTuple):
    radix: int
    leg: int  # bytes between the points of a butterfly
    earlier_twiddles: int


class Transform(NamedTuple):
    points: int
    passes: Address  # the first
    pass_count: int
    # t, t**2 .. t**(radix - 1) for each remainder of each pass: one fewer than there are points
    twiddles: Address
    forward: Routine  # routines of `Strip`
    inverse: Routine


class Lines(NamedTuple):
    """Cache lines to prefetch. A table has the offsets of a strip's, and then zeros."""

    first: Address
    offsets: Address  # or 0


_NOTHING = Lines(0, 0)


class Strip(NamedTuple):
    """A vector of sequences. Their transform stays in cache, so it fetches what is needed next."""

    address: Address
    transform: Transform
    sooner: Lines
    later: Lines


class Tile(NamedTuple):
    """A spectrum is stored as strips of rows, `strip_bytes` apart. So are the rows' twiddles."""

    down: Transform
    across: Transform
    strip_bytes: int
    spectrum_bytes: int
    # Tables for `Lines`, or 0 for a tile that stays in cache. They are of a strip of:
    real_columns: Address
    spectrum_columns: Address
    spectrum_rows: Address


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

    def plus_times(self, first: "Complex", second: "Complex") -> "Complex":
        (a, b), (c, d) = first, second
        return Complex(fma(a, c, fma(-b, d, self.real)), fma(a, d, fma(b, c, self.imag)))

    def plus_scaled(self, other: "Complex", scale: float) -> "Complex":
        return Complex(fma(other.real, scale, self.real), fma(other.imag, scale, self.imag))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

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
                root = _ODD_ROOTS.get((j * k % n, n)) or _ODD_ROOTS[-j * k % n, n].conjugate()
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
def transform(strip: Any, size: int, inverse: bool, has_twiddle_vectors: bool) -> None:
    """In place. The inverse, which is not scaled, is the same steps backwards on swapped parts."""
    real, lanes, (points, passes, pass_count, *_) = (
        FLOATS[size],
        target.lanes(size),
        strip.transform,
    )
    read, part_bytes = (load, VECTOR_BYTES) if has_twiddle_vectors else (broadcast, size)

    fetched = Cell(constant(0))

    def butterfly(first: Value, leg: Value, twiddles: Value, radix: int) -> None:
        for lines in (strip.sooner, strip.later):
            with when(lines.offsets.differs(0)):
                for line in range(lines_per_butterfly(radix)):
                    prefetch(lines.first + load_record(lines.offsets + fetched.value, int, line))
        fetched.value += 8 * lines_per_butterfly(radix)

        def twiddled(values: list[Complex]) -> list[Complex]:
            parts = [read(twiddles + i * part_bytes, real, lanes) for i in range(2 * radix - 2)]
            roots = map(Complex, parts[::2], parts[1::2])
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
                twiddles = Cell(strip.transform.twiddles + step.earlier_twiddles * (2 * part_bytes))
                for start in loop(
                    strip.address, strip.address + points * POINT_BYTES, radix * step.leg
                ):
                    for first in loop(start, start + step.leg, POINT_BYTES):
                        butterfly(first, step.leg, twiddles.value, radix)
                    twiddles.value += 2 * part_bytes * (radix - 1)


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


def transform_columns(
    tile: Any, strip: Value, spectrum: Value, column: Value, size: int, later: Lines = _NOTHING
) -> None:
    """The first half of a transform, for a strip that holds the columns from `column` on."""
    sooner = Lines(spectrum + column * POINT_BYTES, tile.spectrum_columns)
    call_routine(tile.down.forward, Strip(strip, tile.down, sooner, later))
    _turn(tile, spectrum, column, strip, size, into_strip=False)


def invert_columns(
    tile: Any,
    strip: Value,
    spectrum: Value,
    column: Value,
    size: int,
    sooner: Lines = _NOTHING,
    later: Lines = _NOTHING,
) -> None:
    """The second half of an inverse, which leaves the columns from `column` on in `strip`."""
    _turn(tile, spectrum, column, strip, size, into_strip=True)
    call_routine(tile.down.inverse, Strip(strip, tile.down, sooner, later))


def transform_rows(
    tile: Any, spectrum: Value, offset: Value, inverse: bool = False, ahead: Sequence[Value] = ()
) -> None:
    """The other half of either, for the strip of rows at `offset`. It fetches up to two others."""
    across = tile.across._replace(twiddles=tile.across.twiddles + offset)
    sooner, later, *_ = *(Lines(first, tile.spectrum_rows) for first in ahead), _NOTHING, _NOTHING
    strip = Strip(spectrum + offset, across, sooner, later)
    call_routine(across.inverse if inverse else across.forward, strip)


def strip_rows(tile: Any, rows: Value) -> Iterator[tuple[Value, Value]]:
    """Each of a real tile's first rows, and its offset in a strip of columns."""
    for part in loop(0, 2):
        first = part * tile.down.points
        for row in loop(0, minimum(tile.down.points, rows - first)):
            yield first + row, row * POINT_BYTES + part * VECTOR_BYTES
