"""Filter a block by a recipe: a few passes, each a weighted sum of shifted rows.

Every plane of the block has scratch of its own, and a row of interleaved pixels is one wide row.
The input is staged in strips of columns, usually one. A recipe's first passes take a whole strip.
The others take a band of rows at a time, which stays in the first-level cache until the last of
them has written the result.
"""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import Cell, Value, constant, fma, loop, maximum, minimum, select, when
from ...rules.axes import Axes, offset
from ...rules.formats import stored_type
from ..engine.blocks import Grid, locate
from ..engine.copy import Copy
from ..engine.finish import finish
from ..engine.interrupts import checkpoint
from ..engine.launch import MEMO_BYTES, task_routine
from ..engine.memory import any_lane, load
from ..engine.prefetch import Ahead, start_streams
from ..engine.records import call_routine, load_record, store_record
from ..engine.stage import stage
from .bands import BAND, RUN_BYTES, Band, Inside, Pass, Plane, Rows, Style


class Recipe(NamedTuple):
    passes: Address
    strip_passes: int
    pass_count: int  # 0 if the channel is left to another job


class Motion(NamedTuple):
    """How the window moves along one axis."""

    size: int
    before: int
    stride: int
    dilation: int
    span: int


class Passes(NamedTuple):
    grid: Grid
    recipes: Address  # one for each output channel
    is_shared: int  # whether there is only one recipe and one table
    table_bytes: int
    pixel: int  # values in a pixel of a plane
    rows: Motion
    columns: Motion
    x: Axes
    strip: int  # columns
    staging: Address
    staged: Axes
    scanned_bytes: int  # of a plane, to see whether zero weights can be left out
    is_finite: int  # whether they always can
    clear: Routine  # 0 if leftovers in scratch cannot be slow to compute with
    zero: Address
    fills_zeros: int
    sums_at: int
    sums: Axes
    out: Axes
    writes_out: int  # whether wide blocks need no finishing
    divisor: int
    finishing: Address
    ahead: Ahead
    streams_at: int


def _inside(job: Any, x: Value, at: Any, block: Any, cells: Value, lanes: int) -> Inside:
    """The runs of a block's first plane that hold no padding."""
    rows, columns = job.rows, job.columns
    top, left = at.rows * rows.stride - rows.before, at.columns * columns.stride - columns.before
    bottom = top + (block.rows - 1) * rows.stride + rows.span
    start = (maximum(-left, 0) * job.pixel + lanes - 1) & -lanes
    stop = minimum((columns.size - left) * job.pixel, cells * job.pixel + lanes - 1) & -lanes
    has_any = (top >= 0) & (bottom <= rows.size) & (start < stop)
    return Inside(
        corner=x + offset(Axes(at.images, at.groups, top, left), job.x),
        rows=Rows(*[job.x.rows * rows.stride] * 2),
        tap_step=job.x.rows * rows.dilation,
        start=select(has_any, start, 0),
        stop=select(has_any, stop, 0),
    )


def _is_finite(start: Value, size: Value, form: str) -> Value:
    zero = constant(0, stored_type(form), RUN_BYTES // int(form[2:]))
    seen = Cell(zero.bits())
    for at in loop(start, start + size, RUN_BYTES):
        seen.value |= fma(load(at, zero.element, zero.lanes), zero, zero).bits()  # +0 if finite
    return ~any_lane(seen.value)


def _clear_once(job: Any, scratch: Value) -> Value:
    """Tiles read past the end of a row, where subnormals would slow them. True if it did so now."""
    memo = scratch - MEMO_BYTES
    with when(clears := job.clear.differs(0) & load_record(memo, int).equals(0)):
        store_record(memo, 1)
        words, nowhere = Axes(1, 1, 1, job.sums_at // 8), Axes(0, 0, 0, 0)
        call_routine(job.clear, Copy(words, job.zero, nowhere, scratch, Axes(0, 0, 0, 8)))
    return clears


@task_routine("x", "weights", "out")
def passes(task: Any, style: Style) -> None:
    job = load_record(task.details, Passes)
    at, block = locate(job.grid, task.number)
    start = Axes(at.images, at.groups * job.grid.whole.outputs + at.outputs, at.rows, at.columns)
    shape = Axes(block.images, block.groups * block.outputs, block.rows, block.columns)
    cells = (block.columns - 1) * job.columns.stride + job.columns.span
    inside = _inside(job, task.x, at, block, cells, style.lanes) if style.reads else None
    streams = task.scratch + job.streams_at

    # A stride that is too wide for a tile is left to `finish`.
    width = job.pixel * (block.columns if style.stride > 1 else cells - job.columns.span + 1)
    writes_out = (job.writes_out > 0) & (width >= len(style.kept))
    results = select(writes_out, task.out + offset(start, job.out), task.scratch + job.sums_at)
    strides = Axes(*(select(writes_out, *pair) for pair in zip(job.out, job.sums, strict=True)))

    def stage_columns(left: Value, count: Value, to: Value) -> None:
        corner = Axes(at.images, at.groups, at.rows, at.columns * job.columns.stride + left)
        extent = Axes(block.images, block.groups, block.rows, count)
        with when(count > 0):
            stage(job.staging, task.x, to, corner, extent, keep_fill=has_fill)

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
        plane = Plane(scratch, table, skips_zeros.value, style)
        for index in loop(0, recipe.strip_passes):
            step = load_record(recipe.passes, Pass, index)
            rows = (block.rows - 1) * step.spacing + step.extra_rows
            for top in loop(0, rows, BAND):
                checkpoint(task.watch)
                plane.into_scratch(step, Band(top, rows), strip * job.pixel, left * job.pixel)

        shift = image * job.x.images + group * job.x.channels
        own = inside and inside._replace(corner=inside.corner + shift)
        result = results + image * strides.images + channel * strides.channels
        for top in loop(0, select(left + strip < cells, 0, block.rows), BAND):
            checkpoint(task.watch)
            band = Band(top, block.rows)
            for index in loop(recipe.strip_passes, recipe.pass_count - 1):
                step = load_record(recipe.passes, Pass, index)
                plane.into_scratch(step, band, cells * job.pixel, inside=own)
            last = load_record(recipe.passes, Pass, recipe.pass_count - 1)
            targets = band.rows(result, Rows(strides.rows, strides.rows))
            plane.into_result(last, band, targets, width, job.divisor, streams, job.ahead.streams)

    with when(recipe_of(0)[0].pass_count > 0):
        has_fill = _clear_once(job, task.scratch) & (job.fills_zeros > 0) & (cells <= job.strip)
        start_streams(job.ahead, job.grid, task, at, streams)
        for left in loop(0, cells, job.strip):
            strip = minimum(job.strip, cells - left)
            if inside:
                before, right = (
                    (inside.start + job.pixel - 1) // job.pixel,
                    inside.stop // job.pixel,
                )
                stage_columns(left, minimum(before, cells), task.scratch)
                stage_columns(right, cells - right, task.scratch + right * job.staged.columns)
            else:
                stage_columns(left, strip, task.scratch)
            for image in loop(0, block.images):
                for group in loop(0, block.groups, job.pixel):
                    for output in loop(0, block.outputs):
                        filter_plane(image, group, output, left, strip)
        with when(~writes_out):
            finish(job.finishing, results, task.out, start, shape)
