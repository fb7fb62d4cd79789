"""Filter a block by a recipe: a few passes, each a weighted sum of shifted rows in scratch.

Every plane of the block has scratch of its own, and a row of interleaved pixels is one wide row.
The input is staged in strips of columns, usually one. A recipe's first passes take a whole strip.
The others take a band of rows at a time, which stays in the first-level cache until the last of
them has written the result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...ir.layout import Address, Routine, size_of
from ...ir.trace import (
    I64,
    Cell,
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
from ...rules.axes import Axes, offset
from ...rules.formats import convert, stored_type
from ..engine import target
from ..engine.blocks import Grid, locate
from ..engine.copy import Copy
from ..engine.finish import finish
from ..engine.interrupts import checkpoint
from ..engine.launch import MEMO_BYTES, task_routine
from ..engine.memory import any_lane, broadcast, load, store
from ..engine.prefetch import Ahead, advance, start_streams
from ..engine.records import call_routine, load_record, store_record
from ..engine.stage import stage

BAND = 4  # rows in a tile
RUN_BYTES = 2 * target.VECTOR_BYTES  # of each of them


class Style(NamedTuple):
    """What is known at compile time."""

    reads: tuple[str, ...]  # the formats from x's to the sums', if x is read in place
    work: str  # the format of the sums
    writes: tuple[str, ...]  # that in which they are scaled, and those that the result goes through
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
    slides: int  # whether the taps lie on consecutive rows, in that order
    source: Rows
    target_at: int
    target: Rows
    # It makes `(block.rows - 1) * spacing + extra_rows` rows, `unread` values short of the input's.
    spacing: int
    extra_rows: int
    unread: int
    joins_strips: int  # whether the target is as wide as the block


class Recipe(NamedTuple):
    passes: Address
    strip_passes: int
    pass_count: int  # 0 if the channel is left to another job


class Window(NamedTuple):
    """How it moves along one axis."""

    size: int
    before: int
    stride: int
    span: int


class Passes(NamedTuple):
    grid: Grid
    recipes: Address  # one for each output channel
    is_shared: int  # whether there is only one recipe and one table
    table_bytes: int
    pixel: int  # values in a pixel of a plane
    rows: Window
    columns: Window
    x: Axes
    x_rows: Rows
    x_tap: int
    strip: int  # columns
    staging: Address
    staged: Axes
    scanned_bytes: int  # of a plane, to see whether zero weights can be left out
    is_finite: int  # whether they always can
    clear: Routine  # 0 if leftovers in scratch cannot be slow to compute with
    zero: Address
    sums_at: int
    sums: Axes
    out: Axes
    writes_out: int  # whether wide blocks need no finishing
    divisor: int
    finishing: Address
    ahead: Ahead
    streams_at: int


class _Inside(NamedTuple):
    """The values of each of a block's rows that are read in x, and not staged."""

    corner: Value  # where the block's first cell would be
    start: Value
    stop: Value


_TAP = size_of(Tap)


class _Plane:
    """The passes of one output channel over one plane."""

    def __init__(
        self, job: Any, scratch: Value, table: Value, skips_zeros: Value, style: Style
    ) -> None:
        self.job, self.scratch, self.table, self.style = job, scratch, table, style
        self.skips_zeros, self.size = skips_zeros, int(style.work[2:])
        self.zero = constant(0, stored_type(style.work), style.lanes)

    def taps(self, step: Any) -> tuple[Value, Value]:
        """The addresses of a pass's first tap, and of the end of those that count."""
        first = self.table + step.taps + _TAP
        count = select(self.skips_zeros, load_record(first - _TAP, int), step.tap_count)
        return first, first + count * _TAP

    def in_scratch(self, address: Value) -> Value:
        return load(address, self.zero.element, self.zero.lanes)

    def in_x(self, address: Value) -> Value:
        forms = self.style.reads
        return convert(load(address, stored_type(forms[0]), self.zero.lanes), *forms)

    def shifted_tile(self, step: Any, rows: list[Value], at: Value, start: Value) -> list[Value]:
        """A pass's sums for a run of values in each of these rows of scratch."""
        sums = [Cell(start) for _ in rows]
        for tap in loop(*self.taps(step), _TAP):
            shift = load_record(tap, int) + at * self.size
            for row, total in zip(rows, sums, strict=True):
                _add(total, self.in_scratch(row + shift), tap)
        return [total.value for total in sums]

    def column_tile(self, step: Any, rows: list[Value], pitch: Value) -> list[Value]:
        """The same for taps that lie one below the other in x."""
        sums, shift = [Cell(self.zero) for _ in rows], Cell(constant(0))
        for tap in loop(*self.taps(step), _TAP):
            for row, total in zip(rows, sums, strict=True):
                _add(total, self.in_x(row + shift.value), tap)
            shift.value += pitch
        return [total.value for total in sums]

    def sliding_tile(
        self, step: Any, top: Value, pitch: Value, read: Callable[[Value], Value]
    ) -> list[Value]:
        """The same for taps on consecutive rows, each of which is loaded once for the band."""
        (first, end), source = self.taps(step), Cell(top)
        sums = [Cell(self.zero) for _ in range(BAND)]

        def add_row(tap: Value, rows: range) -> None:
            x = read(source.value)
            for row in rows:
                _add(sums[row], x, tap - row * _TAP)
            source.value += pitch

        for row in range(BAND - 1):
            add_row(first + row * _TAP, range(row + 1))
        for tap in loop(first + (BAND - 1) * _TAP, end, _TAP):
            add_row(tap, range(BAND))
        for row in range(BAND - 1):
            add_row(end + row * _TAP, range(row + 1, BAND))
        return [total.value for total in sums]

    def into_scratch(
        self, step: Any, top: Value, rows: Value, width: Value, left: Value, inside: _Inside | None
    ) -> None:
        """One band of a pass, from scratch or, where it is `inside`, from x."""
        sources = _band(self.scratch, step.source, top, rows)
        first = self.scratch + step.target_at + left * step.joins_strips * self.size
        targets, slides = (
            _band(first, step.target, top, rows),
            (step.slides > 0) & (top + BAND <= rows),
        )

        def sweep(start: Any, stop: Value, tile: Callable[[Value], list[Value]]) -> None:
            for at in loop(start, stop, self.zero.lanes):
                for row, sums in zip(targets, tile(at), strict=True):
                    store(row + at * self.size, sums)

        def staged(start: Any, stop: Value) -> None:
            for is_sliding in branches(slides):
                if is_sliding:
                    sweep(
                        start,
                        stop,
                        lambda at: self.sliding_tile(
                            step, sources[0] + at * self.size, step.source.step, self.in_scratch
                        ),
                    )
                else:
                    sweep(start, stop, lambda at: self.shifted_tile(step, sources, at, self.zero))

        if inside is None:
            staged(0, width - step.unread)
            return
        reads_x, size = step.joins_strips > 0, int(self.style.reads[0][2:])
        start, stop = (select(reads_x, end, 0) for end in inside[1:])
        for side in loop(0, 2):
            staged(stop * side, select(side > 0, width - step.unread, start))
        in_x = _band(inside.corner, self.job.x_rows, top, rows)
        for is_sliding in branches(slides):
            if is_sliding:
                sweep(
                    start,
                    stop,
                    lambda at: self.sliding_tile(
                        step, in_x[0] + at * size, self.job.x_tap, self.in_x
                    ),
                )
            else:
                sweep(
                    start,
                    stop,
                    lambda at: self.column_tile(
                        step, [row + at * size for row in in_x], self.job.x_tap
                    ),
                )

    def into_result(
        self, step: Any, sources: list[Value], targets: list[Value], width: Value, streams: Value
    ) -> None:
        job, style, kept = self.job, self.style, self.style.kept
        ending = stored_type(style.writes[0])
        scale, bias = (load(self.table + 8 * field, ending) for field in range(len(Ending._fields)))
        start = self.zero if bias.is_float else self.zero.like(bias)

        def scaled(sums: Value) -> Value:
            sums = shuffle(sums, sums, kept)
            return (
                fma(convert(sums, style.work, style.writes[0]), scale, bias)
                if bias.is_float
                else sums
            )

        def divided(sums: Value) -> Value:
            if bias.is_float:
                return sums / job.divisor.cast("sitofp", ending)
            return _rounded(sums, scale, is_signed=style.work[1] == "i")

        for first in loop(0, width, len(kept)):
            at = maximum(minimum(first, width - len(kept)), 0)  # the last run overlaps another
            advance(streams, job.ahead.streams)
            tile = self.shifted_tile(step, sources, at * style.stride, start)
            results = [Cell(scaled(sums)) for sums in tile]
            with when(job.divisor > 1 if bias.is_float else scale > 0):
                for result in results:
                    result.value = divided(result.value)
            for row, result in zip(targets, results, strict=True):
                store(row + at * int(style.writes[-1][2:]), convert(result.value, *style.writes))


def _add(total: Cell, x: Value, tap: Value) -> None:
    words = broadcast(tap + 8, I64, RUN_BYTES // 8)  # unlike 16 bits, which would need a shuffle
    weight = Value(builder().bitcast(words.ir, x.ir.type))
    total.value = fma(x, weight, total.value) if x.is_float else x * weight + total.value


def _inside(job: Any, x: Value, at: Any, block: Any, cells: Value, lanes: int) -> _Inside:
    """The runs of a block's input that hold no padding."""
    rows, columns = job.rows, job.columns
    top, left = at.rows * rows.stride - rows.before, at.columns * columns.stride - columns.before
    bottom = top + (block.rows - 1) * rows.stride + rows.span
    start = (maximum(-left, 0) * job.pixel + lanes - 1) & -lanes
    stop = minimum((columns.size - left) * job.pixel, cells * job.pixel + lanes - 1) & -lanes
    has_any = (top >= 0) & (bottom <= rows.size) & (start < stop)
    corner = x + offset(Axes(at.images, at.groups, top, left), job.x)
    return _Inside(corner, select(has_any, start, 0), select(has_any, stop, 0))


def _band(first: Value, rows: Any, top: Value, count: Value) -> list[Value]:
    """The addresses of a band's rows. A short band repeats its last."""
    start = first + top * rows.advance
    return [start + minimum(count - 1 - top, i) * rows.step for i in range(BAND)]


def _rounded(value: Value, bits: Value, is_signed: bool) -> Value:
    """value / 2**bits, with ties to even."""
    is_odd = shifted_right(value, bits, is_signed) & 1
    return shifted_right(value + ((bits.like(1) << (bits - 1)) - 1) + is_odd, bits, is_signed)


def _is_finite(start: Value, size: Value, form: str) -> Value:
    zero = constant(0, stored_type(form), RUN_BYTES // int(form[2:]))
    seen = Cell(zero.bits())
    for at in loop(start, start + size, RUN_BYTES):
        seen.value |= fma(load(at, zero.element, zero.lanes), zero, zero).bits()  # +0 if finite
    return ~any_lane(seen.value)


@task_routine("x", "weights", "out")
def passes(task: Any, style: Style) -> None:
    job = load_record(task.details, Passes)
    at, block = locate(job.grid, task.number)
    start = Axes(at.images, at.groups * job.grid.whole.outputs + at.outputs, at.rows, at.columns)
    shape = Axes(block.images, block.groups * block.outputs, block.rows, block.columns)
    cells = (block.columns - 1) * job.columns.stride + job.columns.span
    # A stride that is too wide for a tile is left to `finish`.
    width = job.pixel * (block.columns if style.stride > 1 else cells - job.columns.span + 1)
    writes_out = (job.writes_out > 0) & (width >= len(style.kept))
    results = select(writes_out, task.out + offset(start, job.out), task.scratch + job.sums_at)
    strides = Axes(*(select(writes_out, *pair) for pair in zip(job.out, job.sums, strict=True)))
    inside = _inside(job, task.x, at, block, cells, style.lanes) if style.reads else None

    def stage_columns(left: Value, count: Value, to: Value) -> None:
        corner = Axes(at.images, at.groups, at.rows, at.columns * job.columns.stride + left)
        with when(count > 0):
            stage(
                job.staging, task.x, to, corner, Axes(*shape[:1], block.groups, block.rows, count)
            )

    def recipe_of(channel: Any) -> tuple[Any, Value]:
        index = select(job.is_shared > 0, 0, start.channels + channel)
        return load_record(job.recipes, Recipe, index), task.weights + index * job.table_bytes

    def filter_plane(image: Value, group: Value, output: Value, left: Value, strip: Value) -> None:
        scratch = task.scratch + image * job.staged.images + group * job.staged.channels
        channel, skips_zeros = group * block.outputs + output, Cell(job.is_finite > 0)
        if style.work[1] == "f":
            with when(job.scanned_bytes > 0):
                skips_zeros.value = _is_finite(scratch, job.scanned_bytes, style.work)
        recipe, table = recipe_of(channel)
        plane = _Plane(job, scratch, table, skips_zeros.value, style)
        for index in loop(0, recipe.strip_passes):
            step = load_record(recipe.passes, Pass, index)
            rows = (block.rows - 1) * step.spacing + step.extra_rows
            for top in loop(0, rows, BAND):
                checkpoint(task.watch)
                plane.into_scratch(step, top, rows, strip * job.pixel, left * job.pixel, None)

        own = inside and inside._replace(
            corner=inside.corner + image * job.x.images + group * job.x.channels
        )
        result = results + image * strides.images + channel * strides.channels
        for top in loop(0, select(left + strip < cells, 0, block.rows), BAND):
            checkpoint(task.watch)
            for index in loop(recipe.strip_passes, recipe.pass_count - 1):
                step = load_record(recipe.passes, Pass, index)
                plane.into_scratch(step, top, block.rows, cells * job.pixel, constant(0), own)
            last = load_record(recipe.passes, Pass, recipe.pass_count - 1)
            sources = _band(scratch, last.source, top, block.rows)
            targets = _band(result, Rows(strides.rows, strides.rows), top, block.rows)
            plane.into_result(last, sources, targets, width, task.scratch + job.streams_at)

    with when(recipe_of(0)[0].pass_count > 0):
        memo = task.scratch - MEMO_BYTES
        with when(job.clear.differs(0) & load_record(memo, int).equals(0)):
            store_record(memo, 1)
            words, nowhere = Axes(1, 1, 1, job.sums_at // 8), Axes(0, 0, 0, 0)
            call_routine(job.clear, Copy(words, job.zero, nowhere, task.scratch, Axes(0, 0, 0, 8)))
        start_streams(job.ahead, job.grid, task, at, task.scratch + job.streams_at)
        for left in loop(0, cells, job.strip):
            strip = minimum(job.strip, cells - left)
            if inside:
                right = inside.stop // job.pixel
                stage_columns(
                    left, minimum((inside.start + job.pixel - 1) // job.pixel, cells), task.scratch
                )
                stage_columns(right, cells - right, task.scratch + right * job.staged.columns)
            else:
                stage_columns(left, strip, task.scratch)
            for image in loop(0, block.images):
                for group in loop(0, block.groups, job.pixel):
                    for output in loop(0, block.outputs):
                        filter_plane(image, group, output, left, strip)
        with when(~writes_out):
            finish(job.finishing, results, task.out, start, shape)
