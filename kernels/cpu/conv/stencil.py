"""Small depthwise kernels, read in place: column tiles that pad as they load.

Rows are found through a table, so padded rows cost nothing. So are columns, where a vector holds
channels. A vector of pixels that crosses the left or the right edge is put together from masked
loads, its *patches*, over the fill value.
"""

from typing import Any, NamedTuple

from ...ir.layout import size_of
from ...ir.trace import FLOATS, Cell, Value, branches, constant, loop, minimum, select, when
from ...rules.axes import Axes, offset
from ...rules.padding import FILLED
from ..engine import target
from ..engine.blocks import Grid, locate, tile_starts
from ..engine.finish import Finish
from ..engine.launch import task_routine
from ..engine.memory import broadcast, load, load_lanes, opaque, prefetch, store
from ..engine.pack import first_panel
from ..engine.records import call_routine, load_record, store_record
from ..engine.tiles import COLUMN_ROWS, add_column, column_outputs


class Patch(NamedTuple):
    offset: int  # from the start of the row to where lane 0 would lie
    lanes: int  # a bit for each lane to load


class InPlace(NamedTuple):
    grid: Grid
    x: Axes
    out: Axes
    width: int  # of the kernel
    rows: int  # the address of each padded row's source index, or FILLED
    filled_row: int  # the address of a row of the rows' fill
    fill: int  # the address of the columns' fill
    finish: int  # 0 if there is no activation
    finishing: int


class PixelStencil(NamedTuple):
    common: InPlace
    left: int  # padding
    inner_start: int  # vectors that start in this range of columns cross no edge
    inner_stop: int
    # For each other vector, for each kernel column, the address of its first patch. The next
    # entry ends the list.
    edges: int
    ahead: int  # bytes from a row to the one to prefetch; 0 for none


class ChannelStencil(NamedTuple):
    common: InPlace
    height: int  # of the kernel
    row_stride: int
    row_dilation: int
    spacing: int  # between a tile's rows, which then share loads under dilation too
    columns: int  # like `InPlace.rows`
    column_stride: int
    column_dilation: int
    tap_bytes: int


def _row(job: Any, plane: Value, padded_row: Value) -> Value:
    index = load_record(job.rows, int, padded_row)
    return select(index.equals(FILLED), job.filled_row, plane + index * job.x.rows)


def _activate(job: Any, task: Any, at: Any, block: Any) -> None:
    with when(job.finish.differs(0)):
        start = Axes(
            at.images, at.groups * job.grid.whole.outputs + at.outputs, at.rows, at.columns
        )
        shape = Axes(block.images, block.groups * block.outputs, block.rows, block.columns)
        sums = task.out + offset(start, job.out)
        call_routine(job.finish, Finish(job.finishing, sums, task.out, start, shape))


@task_routine("x", "weights", "out")
def pixel_stencil(task: Any, size: int, height: int) -> None:
    own = load_record(task.details, PixelStencil)
    job = own.common
    real, lanes = FLOATS[size], target.lanes(size)
    at, block = locate(job.grid, task.number)
    outputs, area = job.grid.whole.outputs, height * job.width
    bottom, right = at.rows + block.rows, at.columns + block.columns

    def edge_rows(rows: list[Value], column: Value, v: Value) -> list[Value]:
        skipped = select(column < own.inner_start, 0, own.inner_stop - own.inner_start)
        entry = (column - skipped) // lanes * job.width + v
        values = [Cell(broadcast(job.fill, real, lanes)) for _ in rows]
        start, stop = (load_record(own.edges, int, entry + i) for i in (0, 1))
        for place in loop(start, stop, size_of(Patch)):
            patch = load_record(place, Patch)
            for row, value in zip(rows, values, strict=True):
                value.value = load_lanes(row + patch.offset, patch.lanes, value.value)
        return [value.value for value in values]

    def tile(rows: list[Value], column: Value, kernel: Value, is_inner: bool) -> list[Cell]:
        sums = [Cell(constant(0, real, lanes)) for _ in range(COLUMN_ROWS)]
        for v in loop(0, job.width):
            if is_inner:
                xs = [load(row + (column + v - own.left) * size, real, lanes) for row in rows]
            else:
                xs = edge_rows(rows, column, v)
            taps = (kernel + (u * job.width + v) * size for u in range(height))
            add_column(sums, xs, (broadcast(tap, real, lanes) for tap in taps))
        return sums

    def strip(plane: Value, top: Value, kernel: Value, out: Value) -> None:
        """COLUMN_ROWS rows of one output channel."""
        rows = [_row(job, plane, top + i) for i in range(COLUMN_ROWS + height - 1)]
        bias = broadcast(kernel + area * size, real, lanes)
        for column in loop(at.columns, right, lanes):
            with when(own.ahead.differs(0)):
                for row in rows[-COLUMN_ROWS:]:
                    prefetch(row + (own.ahead + column * size))
            for is_inner in branches((column >= own.inner_start) & (column < own.inner_stop)):
                sums = tile(rows, column, kernel, is_inner)
                for to, total in column_outputs(
                    sums, out + column * size, job.out.rows, bottom - top
                ):
                    store(to, total + bias, minimum(right - column, lanes))

    for image in loop(at.images, at.images + block.images):
        for group in loop(at.groups, at.groups + block.groups):
            plane, first = task.x + offset((image, group), job.x[:2]), group * outputs + at.outputs
            for top in loop(at.rows, bottom, COLUMN_ROWS):
                for channel in loop(first, first + block.outputs):
                    kernel = first_panel(task.weights) + channel * (area + 1) * size
                    strip(plane, top, kernel, task.out + offset((image, channel, top), job.out[:3]))
    _activate(job, task, at, block)


@task_routine("x", "weights", "out")
def channel_stencil(task: Any, size: int, height: int) -> None:
    """`height` is the kernel's if its rows can share loads, and otherwise 1."""
    own = load_record(task.details, ChannelStencil)
    job, real, lanes, reach = own.common, FLOATS[size], target.lanes(size), COLUMN_ROWS + height - 1
    at, block = locate(job.grid, task.number)
    bottom, weights = at.rows + block.rows, first_panel(task.weights)

    def tile(column: Value, channel: Value, count: Value | None) -> list[Cell]:
        sums = [Cell(constant(0, real, lanes)) for _ in range(COLUMN_ROWS)]
        for v in loop(0, job.width):
            index = load_record(
                own.columns, int, column * own.column_stride + v * own.column_dilation
            )
            place = opaque(index * job.x.columns + channel * size)
            for u in loop(0, own.height) if height == 1 else [0]:
                kernel = weights + (u * job.width + v) * own.tap_bytes + channel * size
                for is_filled in branches(index.equals(FILLED)):
                    rows = (load_record(task.scratch, int, u * reach + i) for i in range(reach))
                    xs = [
                        broadcast(job.fill, real, lanes)
                        if is_filled
                        else load(row + place, real, lanes, count)
                        for row in rows
                    ]
                    taps = (kernel + i * job.width * own.tap_bytes for i in range(height))
                    add_column(sums, xs, (load(tap, real, lanes) for tap in taps))
        return sums

    for image in loop(at.images, at.images + block.images):
        for top in tile_starts(at.rows, bottom, own.spacing, COLUMN_ROWS):
            rows = (bottom - top + own.spacing - 1) // own.spacing
            for u in loop(0, own.height if height == 1 else 1):
                for i in loop(0, reach):
                    padded_row = (top + i * own.spacing) * own.row_stride + u * own.row_dilation
                    row = _row(job, task.x + image * job.x.images, padded_row)
                    store_record(task.scratch, row, u * reach + i)
            for column in loop(at.columns, at.columns + block.columns):
                for channel in loop(at.groups, at.groups + block.groups, lanes):
                    left = at.groups + block.groups - channel
                    bias = load(
                        weights + own.height * job.width * own.tap_bytes + channel * size,
                        real,
                        lanes,
                    )
                    out = task.out + offset((image, channel, top, column), job.out)
                    for is_whole in branches(left >= lanes):
                        count = None if is_whole else left
                        sums = tile(column, channel, count)
                        for to, total in column_outputs(
                            sums, out, own.spacing * job.out.rows, rows
                        ):
                            store(to, total + bias, count)
    _activate(job, task, at, block)
