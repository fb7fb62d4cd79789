"""Small depthwise kernels, read in place: column tiles that pad as they load.

Rows are found through a table, so padded rows cost nothing. So are columns, where a vector holds
channels. A vector of pixels that crosses the left or the right edge is put together from masked
loads, its *patches*, over the fill value.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...ir.layout import Address, size_of
from ...ir.trace import FLOATS, Cell, Value, branches, constant, loop, minimum, select, when
from ...rules.axes import Axes, offset
from ...rules.padding import FILLED
from ..engine import target
from ..engine.blocks import Grid, locate
from ..engine.finish import finish
from ..engine.launch import task_routine
from ..engine.memory import broadcast, load, load_lanes, opaque, prefetch, store
from ..engine.pack import first_panel
from ..engine.records import load_record
from ..engine.tiles import COLUMN_ROWS, add_column, column_outputs


class Patch(NamedTuple):
    offset: int  # from the start of the row to where lane 0 would lie
    lanes: int  # a bit for each lane to load


class Stencil(NamedTuple):
    grid: Grid
    x: Axes
    out: Axes
    width: int  # of the kernel
    rows: Address  # each padded row's source index, or FILLED
    filled_row: Address  # a row of the rows' fill
    fill: Address  # the columns' fill
    finishing: Address  # 0 if there is no activation


class PixelStencil(NamedTuple):
    common: Stencil
    left: int  # padding
    inner_start: int  # vectors that start in this range of columns cross no edge
    inner_stop: int
    # For each other vector, for each kernel column, the address of its first patch. The next
    # entry ends the list.
    edges: Address
    ahead: int  # bytes from a row to the one to prefetch; 0 for none


class ChannelStencil(NamedTuple):
    common: Stencil
    columns: Address  # like `Stencil.rows`
    stride: int
    dilation: int
    spacing: int  # the rows' dilation: a strip's rows lie so far apart, and so share their loads
    tap_bytes: int


def _rows(job: Any, plane: Value, top: Value, height: int, spacing: Any = 1) -> list[Value]:
    """The addresses of the rows under a strip of COLUMN_ROWS outputs."""
    indices = (
        load_record(job.rows, int, top + i * spacing) for i in range(COLUMN_ROWS + height - 1)
    )
    return [select(i.equals(FILLED), job.filled_row, plane + i * job.x.rows) for i in indices]


def _activate(job: Any, task: Any, at: Any, block: Any) -> None:
    with when(job.finishing.differs(0)):
        start = Axes(at.images, at.groups * job.grid.whole.outputs + at.outputs, *at[3:])
        shape = Axes(block.images, block.groups * block.outputs, block.rows, block.columns)
        sums = task.out + offset(start, job.out)
        finish(job.finishing, sums, task.out, start, shape)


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
        rows = _rows(job, plane, top, height)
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
    own = load_record(task.details, ChannelStencil)
    job, real, lanes = own.common, FLOATS[size], target.lanes(size)
    at, block = locate(job.grid, task.number)
    bottom, end = at.rows + block.rows, at.groups + block.groups

    def weight(channel: Value, u: int, v: Value | int) -> Value:
        tap = first_panel(task.weights) + (u * job.width + v) * own.tap_bytes
        return load(tap + channel * size, real, lanes)

    def tile(rows: list[Value], column: Value, channel: Value, count: Value | None) -> list[Cell]:
        sums = [Cell(constant(0, real, lanes)) for _ in range(COLUMN_ROWS)]
        for v in loop(0, job.width):
            index = load_record(own.columns, int, column * own.stride + v * own.dilation)
            place = opaque(index * job.x.columns + channel * size)
            for is_filled in branches(index.equals(FILLED)):
                xs = [
                    broadcast(job.fill, real, lanes)
                    if is_filled
                    else load(row + place, real, lanes, count)
                    for row in rows
                ]
                add_column(sums, xs, (weight(channel, u, v) for u in range(height)))
        return sums

    def tops() -> Iterator[Value]:
        for first in loop(at.rows, bottom, COLUMN_ROWS * own.spacing):
            yield from loop(first, minimum(first + own.spacing, bottom))

    for image in loop(at.images, at.images + block.images):
        for top in tops():
            rows = _rows(job, task.x + image * job.x.images, top, height, own.spacing)
            pitch, remaining = job.out.rows * own.spacing, (bottom - top - 1) // own.spacing + 1
            for column in loop(at.columns, at.columns + block.columns):
                for channel in loop(at.groups, end, lanes):
                    out = task.out + offset((image, channel, top, column), job.out)
                    for is_whole in branches(end - channel >= lanes):
                        count = None if is_whole else end - channel
                        sums, bias = tile(rows, column, channel, count), weight(channel, height, 0)
                        for to, total in column_outputs(sums, out, pitch, remaining):
                            store(to, total + bias, count)
    _activate(job, task, at, block)
