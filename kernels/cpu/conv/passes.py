"""Filter a block by a recipe: a few passes, each a weighted sum of shifted rows in scratch.

Every plane of the block has scratch of its own, and a row of interleaved pixels is one wide row.
The input is staged in strips of columns, usually one. A recipe's first passes take a whole strip.
The others take a band of rows at a time, which stays in the first-level cache until the last of
them has written the result.
"""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine, size_of
from ...ir.trace import (
    Cell,
    Value,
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
from ..engine.records import call_routine, load_record, store_record
from ..engine.stage import stage

BAND = 4  # rows in a tile
RUN_BYTES = 2 * target.VECTOR_BYTES  # of each of them


class Style(NamedTuple):
    """What is known at compile time."""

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
    weight: int  # the bits of a value, in the word's first bytes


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


class Passes(NamedTuple):
    grid: Grid
    recipes: Address  # one for each output channel
    is_shared: int  # whether there is only one recipe and one table
    table_bytes: int
    pixel: int  # values in a pixel of a plane
    column_stride: int
    column_span: int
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


class _Plane:
    """The passes of one output channel over one plane."""

    def __init__(self, scratch: Value, table: Value, skips_zeros: Value, style: Style) -> None:
        self.scratch, self.table, self.skips_zeros, self.style = scratch, table, skips_zeros, style
        self.element, self.size = stored_type(style.work), int(style.work[2:])

    def tile(self, step: Any, rows: list[Value], at: Value, start: Value) -> list[Value]:
        """A pass's sums for a run of values in each of these rows."""
        first, sums = self.table + step.taps + size_of(Tap), [Cell(start) for _ in rows]
        count = select(self.skips_zeros, load_record(first - size_of(Tap), int), step.tap_count)
        for tap in loop(first, first + count * size_of(Tap), size_of(Tap)):
            shift = load_record(tap, int) + at * self.size
            weight = broadcast(tap + 8, self.element, start.lanes)
            for row, total in zip(rows, sums, strict=True):
                x = load(row + shift, self.element, start.lanes)
                total.value = (
                    fma(x, weight, total.value) if x.is_float else x * weight + total.value
                )
        return [total.value for total in sums]

    def into_scratch(self, step: Any, top: Value, rows: Value, width: Value, left: Value) -> None:
        sources = _band(self.scratch, step.source, top, rows)
        first = self.scratch + step.target_at + left * step.joins_strips * self.size
        targets, zero = _band(first, step.target, top, rows), self.zero()
        for at in loop(0, width - step.unread, zero.lanes):
            for row, sums in zip(targets, self.tile(step, sources, at, zero), strict=True):
                store(row + at * self.size, sums)

    def into_result(
        self, step: Any, sources: list[Value], targets: list[Value], width: Value, divisor: Value
    ) -> None:
        style, kept = self.style, self.style.kept
        ending = stored_type(style.writes[0])
        scale, bias = (load(self.table + 8 * field, ending) for field in range(len(Ending._fields)))
        start = self.zero() if bias.is_float else self.zero().like(bias)
        for first in loop(0, width, len(kept)):
            at = minimum(
                first, maximum(width - len(kept), 0)
            )  # the last run overlaps its neighbour
            sums = self.tile(step, sources, at * style.stride, start)
            sums = [shuffle(each, each, kept) for each in sums]
            if bias.is_float:
                sums = [
                    fma(convert(each, style.work, style.writes[0]), scale, bias) for each in sums
                ]
            results = [Cell(each) for each in sums]
            with when(divisor > 1 if bias.is_float else scale > 0):
                for result in results:
                    result.value = (
                        result.value / divisor.cast("sitofp", ending)
                        if bias.is_float
                        else _rounded(result.value, scale, is_signed=style.work[1] == "i")
                    )
            for row, result in zip(targets, results, strict=True):
                store(row + at * int(style.writes[-1][2:]), convert(result.value, *style.writes))

    def zero(self) -> Value:
        return constant(0, self.element, self.style.lanes)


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
    cells = (block.columns - 1) * job.column_stride + job.column_span
    # A stride that is too wide for a tile is left to `finish`.
    width = job.pixel * (block.columns if style.stride > 1 else cells - job.column_span + 1)
    writes_out = (job.writes_out > 0) & (width >= len(style.kept))
    results = select(writes_out, task.out + offset(start, job.out), task.scratch + job.sums_at)
    strides = Axes(*(select(writes_out, *pair) for pair in zip(job.out, job.sums, strict=True)))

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
        plane = _Plane(scratch, table, skips_zeros.value, style)
        for index in loop(0, recipe.strip_passes):
            step = load_record(recipe.passes, Pass, index)
            rows = (block.rows - 1) * step.spacing + step.extra_rows
            for top in loop(0, rows, BAND):
                checkpoint(task.watch)
                plane.into_scratch(step, top, rows, strip * job.pixel, left * job.pixel)

        result = results + image * strides.images + channel * strides.channels
        for top in loop(0, select(left + strip < cells, 0, block.rows), BAND):
            checkpoint(task.watch)
            for index in loop(recipe.strip_passes, recipe.pass_count - 1):
                step = load_record(recipe.passes, Pass, index)
                plane.into_scratch(step, top, block.rows, cells * job.pixel, constant(0))
            last = load_record(recipe.passes, Pass, recipe.pass_count - 1)
            sources = _band(scratch, last.source, top, block.rows)
            targets = _band(result, Rows(strides.rows, strides.rows), top, block.rows)
            plane.into_result(last, sources, targets, width, job.divisor)

    with when(recipe_of(0)[0].pass_count > 0):
        memo = task.scratch - MEMO_BYTES
        with when(job.clear.differs(0) & load_record(memo, int).equals(0)):
            store_record(memo, 1)
            words, nowhere = Axes(1, 1, 1, job.sums_at // 8), Axes(0, 0, 0, 0)
            call_routine(job.clear, Copy(words, job.zero, nowhere, task.scratch, Axes(0, 0, 0, 8)))
        for left in loop(0, cells, job.strip):
            strip = minimum(job.strip, cells - left)
            corner = Axes(at.images, at.groups, at.rows, at.columns * job.column_stride + left)
            extent = Axes(block.images, block.groups, block.rows, strip)
            stage(job.staging, task.x, task.scratch, corner, extent)
            for image in loop(0, block.images):
                for group in loop(0, block.groups, job.pixel):
                    for output in loop(0, block.outputs):
                        filter_plane(image, group, output, left, strip)
        with when(~writes_out):
            finish(job.finishing, results, task.out, start, shape)
