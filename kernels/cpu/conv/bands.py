"""One band of one pass: a few rows of a weighted sum of shifted rows, a tile at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...ir.layout import size_of
from ...ir.trace import (
    I64,
    Cell,
    Operand,
    Value,
    branches,
    builder,
    constant,
    fma,
    loop,
    maximum,
    minimum,
    select,
    shifted_right,
    shuffle,
    when,
)
from ...rules.formats import convert, stored_type
from ..engine import target
from ..engine.memory import broadcast, load, store
from ..engine.prefetch import advance
from ..engine.records import load_record

BAND = 4  # rows in a tile
RUN_BYTES = 2 * target.VECTOR_BYTES  # of each of them
# How a pass finds its taps: by their offsets; on consecutive rows; or as the change of a sum of
# consecutive rows, which is exact only for integers.
SHIFTED, SLIDING, RUNNING = range(3)


class Style(NamedTuple):
    """What is known at compile time."""

    reads: tuple[str, ...]  # the formats from x's to the sums', if x is read in place
    work: str  # the format of the sums
    writes: tuple[str, ...]  # that in which they are scaled, and those that the result goes through
    down: int  # the method of passes that are not SHIFTED
    stride: int  # the last pass keeps one pixel in so many
    pixel: int  # values in a pixel, if there is a stride

    @property
    def lanes(self) -> int:
        return RUN_BYTES // int(self.work[2:])

    @property
    def kept(self) -> list[int]:
        """The lanes of a tile's row that are outputs."""
        period = self.stride * self.pixel
        return [lane for lane in range(self.lanes // period * period) if lane % period < self.pixel]


class Tap(NamedTuple):
    """A channel's table is an array of these. Each list of taps follows one that holds its count.

    That count leaves out the taps of weight zero, which come last.
    """

    offset: int  # in a plane's scratch
    weight: int  # the bits of a value, repeated to fill the word


class Ending(NamedTuple):
    """The first entry of a channel's table."""

    scale: int  # for integers, how many bits to shift out
    bias: int


class Rows(NamedTuple):
    """Row `i` of the band that starts at row `top` lies `top * advance + i * step` bytes on."""

    advance: int
    step: int


class Pass(NamedTuple):
    taps: int  # where in the table their list is
    tap_count: int
    method: int
    source: Rows
    target_at: int
    target: Rows
    # It makes `(block.rows - 1) * spacing + extra_rows` rows, `unread` values short of the input's.
    spacing: int
    extra_rows: int
    unread: int
    makes_lines: int  # whether it takes the input's rows to the output's


class Inside(NamedTuple):
    """The values of each of a plane's rows that are read in x, and not staged."""

    corner: Value  # where the first cell would be
    rows: Rows
    tap_step: Value
    start: Value
    stop: Value


class Band(NamedTuple):
    top: Value
    count: Value  # of the pass's rows

    def rows(self, first: Value, lie: Any) -> list[Value]:
        """Their addresses. A short band repeats its last row."""
        start, last = first + self.top * lie.advance, self.count - 1 - self.top
        return [start + minimum(last, i) * lie.step for i in range(BAND)]

    def parts(self, length: Value, unit: int) -> tuple[Value, list[Value]]:
        """A single row is cut into a band of parts: their length, and where each one starts."""
        part = (length + (BAND * unit - 1)) // (BAND * unit) * unit
        part = select((self.count - self.top).equals(1), minimum(part, length), length)
        return part, [minimum(length - part, part * i) for i in range(BAND)]


def _moved(rows: list[Value], shifts: list[Value], step: int) -> list[Value]:
    return [row + shift * step for row, shift in zip(rows, shifts, strict=True)]


_TAP = size_of(Tap)
_Read = Callable[[Value], Value]


def _plus(total: Value, x: Value, tap: Value) -> Value:
    words = broadcast(tap + 8, I64, RUN_BYTES // 8)  # unlike 16 bits, which would need a shuffle
    weight = Value(builder().bitcast(words.ir, x.ir.type))
    return fma(x, weight, total) if x.is_float else x * weight + total


def _rounded(value: Value, bits: Value, is_signed: bool) -> Value:
    """value / 2**bits, with ties to even."""
    is_odd = shifted_right(value, bits, is_signed) & 1
    return shifted_right(value + ((bits.like(1) << (bits - 1)) - 1) + is_odd, bits, is_signed)


class Plane:
    """One plane's scratch, under one output channel's table."""

    def __init__(self, scratch: Value, table: Value, skips_zeros: Value, style: Style) -> None:
        self._scratch, self._table, self._skips_zeros = scratch, table, skips_zeros
        self._style, self._size = style, int(style.work[2:])
        self._zero = constant(0, stored_type(style.work), style.lanes)

    def _taps(self, step: Any) -> tuple[Value, Value]:
        """The addresses of a pass's first tap, and of the end of those that count."""
        first = self._table + step.taps + _TAP
        count = select(self._skips_zeros, load_record(first - _TAP, int), step.tap_count)
        return first, first + count * _TAP

    def _reader(self, at: Value, *forms: str) -> _Read:
        """A function from a row's address to its run from value `at` on."""
        element, shift = stored_type(forms[0]), at * int(forms[0][2:])
        return lambda row: convert(load(row + shift, element, self._zero.lanes), *forms)

    def _shifted(
        self, step: Any, rows: list[Value], read: _Read, start: Value, pitch: Value | None = None
    ) -> list[Value]:
        """A tile. With a `pitch`, the taps lie one below the other, whatever their offsets."""
        sums, below = [Cell(start) for _ in rows], Cell(constant(0))
        for tap in loop(*self._taps(step), _TAP):
            shift = load_record(tap, int) if pitch is None else below.value
            for row, total in zip(rows, sums, strict=True):
                total.value = _plus(total.value, read(row + shift), tap)
            if pitch is not None:
                below.value += pitch
        return [total.value for total in sums]

    def _sliding(self, step: Any, top: Value, pitch: Value, read: _Read) -> list[Value]:
        """A whole band's tile, which loads each row once for all the sums that it is in."""
        (first, end), source = self._taps(step), Cell(top)
        sums = [Cell(self._zero) for _ in range(BAND)]

        def add_row(tap: Value, rows: range) -> None:
            x = read(source.value)
            for row in rows:
                sums[row].value = _plus(sums[row].value, x, tap - row * _TAP)
            source.value += pitch

        for row in range(BAND - 1):
            add_row(first + row * _TAP, range(row + 1))
        for tap in loop(first + (BAND - 1) * _TAP, end, _TAP):
            add_row(tap, range(BAND))
        for row in range(BAND - 1):
            add_row(end + row * _TAP, range(row + 1, BAND))
        return [total.value for total in sums]

    def _running(
        self, step: Any, band: Band, rows: list[Value], pitch: Value, read: _Read, above: Value
    ) -> list[Value]:
        """A tile in which each sum is the one `above` it, plus a row and less another."""
        total, sums = Cell(self._zero), []
        for is_first in branches(band.top.equals(0)):
            if is_first:
                for tap in loop(0, step.tap_count):
                    total.value += read(rows[0] + tap * pitch)
            else:
                total.value = load(above, self._zero.element, self._zero.lanes)
        for number, row in enumerate(rows):
            with when((band.top + number > 0) & (band.top + number < band.count)):
                total.value += read(row + (step.tap_count - 1) * pitch) - read(row - pitch)
            sums.append(total.value)
        return sums

    def into_scratch(
        self, step: Any, band: Band, width: Value, left: Operand = 0, inside: Inside | None = None
    ) -> None:
        """`left` is the first value of the strip that is staged."""
        first = self._scratch + step.target_at + step.makes_lines * left * self._size
        targets, down = band.rows(first, step.target), self._style.down
        above = band._replace(top=band.top - BAND).rows(first, step.target)[-1]
        is_special = step.method.differs(SHIFTED)
        # A sliding tile reads the rows of a whole band, and a running one cannot take parts.
        is_special &= band.top + BAND <= band.count if down == SLIDING else band.count > 1

        def sweep(start: Any, stop: Value, rows: list[Value], pitch: Any, *forms: str) -> None:
            below, lanes = step.source.step if pitch is None else pitch, self._zero.lanes
            for special in branches(is_special) if down != SHIFTED else [False]:
                length, into = (stop - start + (lanes - 1)) & -lanes, targets
                sources = rows
                if not special:
                    length, shifts = band.parts(length, lanes)
                    sources = _moved(rows, shifts, int(forms[0][2:]))
                    into = _moved(targets, shifts, self._size)
                for at in loop(start, start + length, lanes):
                    read, shift = self._reader(at, *forms), at * self._size
                    if not special:
                        tile = self._shifted(step, sources, read, self._zero, pitch)
                    elif down == SLIDING:
                        tile = self._sliding(step, rows[0], below, read)
                    else:
                        tile = self._running(step, band, rows, below, read, above + shift)
                    for row, sums in zip(into, tile, strict=True):
                        store(row + shift, sums)

        staged = band.rows(self._scratch, step.source), None, self._style.work
        if inside is None:
            sweep(0, width - step.unread, *staged)
            return
        start, stop = (step.makes_lines * end for end in (inside.start, inside.stop))
        for side in loop(0, 2):
            sweep(stop * side, select(side > 0, width - step.unread, start), *staged)
        in_x = band.rows(inside.corner, inside.rows)
        sweep(start, stop, in_x, inside.tap_step, *self._style.reads)

    def into_result(
        self,
        step: Any,
        band: Band,
        targets: list[Value],
        width: Value,
        divisor: Value,
        *ahead: Value,
    ) -> None:
        """`ahead` are the streams to prefetch, and their count."""
        style, kept, ending = self._style, self._style.kept, stored_type(self._style.writes[0])
        scale, bias = (load(self._table + 8 * n, ending) for n in range(len(Ending._fields)))
        start = self._zero if bias.is_float else self._zero.like(bias)
        (width, shifts), size = band.parts(width, len(kept)), int(style.writes[-1][2:])
        sources = _moved(band.rows(self._scratch, step.source), shifts, style.stride * self._size)
        targets = _moved(targets, shifts, size)

        def scaled(sums: Value) -> Value:
            sums = convert(shuffle(sums, sums, kept), style.work, style.writes[0])
            return fma(sums, scale, bias) if bias.is_float else sums

        def divided(sums: Value) -> Value:
            if bias.is_float:
                return sums / divisor.cast("sitofp", ending)
            return _rounded(sums, scale, is_signed=style.work[1] == "i")

        for first in loop(0, width, len(kept)):
            at = maximum(minimum(first, width - len(kept)), 0)  # the last run overlaps another
            advance(*ahead)
            tile = self._shifted(step, sources, self._reader(at * style.stride, style.work), start)
            results = [Cell(scaled(sums)) for sums in tile]
            with when(divisor > 1 if bias.is_float else scale > 0):
                for result in results:
                    result.value = divided(result.value)
            for row, result in zip(targets, results, strict=True):
                store(row + at * size, convert(result.value, *style.writes))
