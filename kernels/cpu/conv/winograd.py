"""Winograd's algorithm on one block: transform, multiply and transform back while it is in cache.

A strided or long kernel is cut into *pieces*, short kernels that count as further input channels.
With dilation, a tile's outputs lie `spacing` apart. A block with a huge input, or a result that is
not finite, is done again by the direct sum, which keeps such values inside their windows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import (
    F64,
    FLOATS,
    Cell,
    Value,
    branches,
    constant,
    fma,
    loop,
    minimum,
    select,
    total,
    when,
)
from ...rules.axes import Axes, offset
from ...rules.summation import HUGE
from ..engine import target
from ..engine.blocks import Grid, locate, tile_starts
from ..engine.copy import vectors
from ..engine.finish import finish
from ..engine.interrupts import checkpoint
from ..engine.launch import MEMO_BYTES, hand_over, task_routine
from ..engine.memory import any_lane, load, opaque, store
from ..engine.pack import first_panel
from ..engine.prefetch import Ahead, start_streams
from ..engine.records import call_routine, load_record, store_record
from ..engine.stage import stage
from ..engine.tiles import Operands, Sweep
from .minimal_filtering import Filtering, matrices, transform


class TileAxis(NamedTuple):
    """Tiles along one axis of the staged input."""

    spacing: int
    stride: int
    span: int  # of the kernel
    pieces: Address  # each piece's first cell
    piece_count: int


class WinogradWeights(NamedTuple):
    """Transformed weights, [panel][product][piece, channel][width], after the packed ones."""

    inputs: int
    area: int
    pieces: int
    taps: Address  # for each piece, of each tap's index in the kernel, or -1
    width: int
    packed_panel_bytes: int
    start: int
    product_bytes: int


class Winograd(NamedTuple):
    grid: Grid
    rows: TileAxis
    columns: TileAxis
    weights: WinogradWeights
    panels: int  # in a group
    staging: Address
    staged: Axes
    # Places in scratch. The products take the place of the staged input.
    transformed_at: int
    sums_at: int  # 0 if the sums are made in the output itself
    streams_at: int
    steps: Operands  # between products
    tile_steps: Operands  # between tiles
    tile: Routine
    sites: Address
    taps: Address
    partial: int  # channels in a partial sum
    sums: Axes
    finishing: Address
    ahead: Ahead
    weights_ahead: int
    direct: Routine
    direct_details: Address


WEIGHT_TASK_CHANNELS = 32


@task_routine("out")
def transform_weights(task: Any, size: int, down: Filtering, across: Filtering) -> None:
    """Transform some input channels of one panel in `task.out`, in float64."""
    job = load_record(task.details, WinogradWeights)
    real, lanes, row_bytes = FLOATS[size], target.lanes(8), job.width * size
    chunks = (job.inputs + WEIGHT_TASK_CHANNELS - 1) // WEIGHT_TASK_CHANNELS
    panel, first = task.number // chunks, task.number % chunks * WEIGHT_TASK_CHANNELS
    packed = first_panel(task.out) + panel * job.packed_panel_bytes
    products = down.products * across.products
    out = first_panel(task.out) + job.start + panel * products * job.product_bytes

    def one(source: Value, piece: Value, to: Value) -> None:
        def read(u: int, v: int) -> Value:
            tap = load_record(job.taps, int, (piece * down.taps + u) * across.taps + v)
            values = load(source + tap * row_bytes, real, lanes, select(tap < 0, 0, lanes))
            return values.cast("fpext", F64)

        for row in transform(matrices(down).weight, matrices(across).weight, read):
            for value in row:
                store(to, value.cast("fptrunc", real))
                to = opaque(to + job.product_bytes)

    for piece in loop(0, job.pieces):
        for channel in loop(first, minimum(first + WEIGHT_TASK_CHANNELS, job.inputs)):
            for at in loop(0, row_bytes, lanes * size):
                to = out + (piece * job.inputs + channel) * row_bytes + at
                one(packed + channel * job.area * row_bytes + at, piece, to)


def _reach(axis: Any, outputs: Value) -> Value:
    return (outputs - 1) * axis.stride + axis.span


def _holds_huge(job: Any, staged: Value, block: Any, size: int) -> Value:
    real, lanes = FLOATS[size], target.lanes(size)
    found = Cell(constant(0, real, lanes).bits())
    for image in loop(0, block.images):
        for row in loop(0, _reach(job.rows, block.rows)):
            for column in loop(0, _reach(job.columns, block.columns)):
                pixel = staged + offset((image, 0, row, column), job.staged)
                for channel, count in vectors(job.weights.inputs, lanes):
                    values = load(pixel + channel * size, real, lanes, count)
                    found.value |= (abs(values) >= HUGE).cast("sext", found.value.element)
    return any_lane(found.value)


def _cells(axis: Any, start: Value, outputs: Value, count: int, pitch: Value) -> Iterator[Any]:
    """For each piece, the offsets of a tile's inputs. Those past the block repeat its last."""
    last = _reach(axis, outputs) - 1
    for piece in loop(0, axis.piece_count):
        first = load_record(axis.pieces, int, piece) + start * axis.stride
        yield [minimum(first + i * axis.spacing * axis.stride, last) * pitch for i in range(count)]


@task_routine("x", "weights", "out")
def winograd(task: Any, size: int, down: Filtering, across: Filtering) -> None:
    job = load_record(task.details, Winograd)
    real, lanes, weights = FLOATS[size], target.lanes(size), job.weights
    at, block = locate(job.grid, task.number)
    staged = products = task.scratch
    transformed, streams = task.scratch + job.transformed_at, task.scratch + job.streams_at
    count, depth = down.products * across.products, weights.pieces * weights.inputs
    start = Axes(at.images, at.groups * job.grid.whole.outputs + at.outputs, at.rows, at.columns)
    shape = Axes(block.images, block.outputs, block.rows, block.columns)
    sums = select(job.sums_at > 0, task.scratch + job.sums_at, task.out + offset(start, job.sums))
    zero = constant(0, real, lanes)
    nonfinite, number = Cell(zero), Cell(constant(0))

    def tiles() -> Iterator[tuple[Value, Value, Value]]:
        number.value = constant(0)
        for image in loop(0, block.images):
            for row in tile_starts(0, block.rows, job.rows.spacing, down.outputs):
                for column in tile_starts(0, block.columns, job.columns.spacing, across.outputs):
                    yield image, row, column
                    number.value += 1

    def transform_input(x: Value, rows: list[Value], columns: list[Value], to: Value) -> None:
        def read(i: int, j: int) -> Value:
            return load(opaque(x + columns[j]) + rows[i], real, lanes)

        for row in transform(matrices(down).input, matrices(across).input, read):
            for value in row:
                store(to, value)  # spare lanes are overwritten by the next piece, or unread
                to = opaque(to + job.steps.x)

    def multiply(panel: Value) -> None:
        together = select(depth > job.partial, 1, count)
        for product in loop(0, count, together):
            for first in loop(0, depth, job.partial):
                x = transformed + product * job.steps.x + first * size
                weight = panel + product * job.steps.weight + first * weights.width * size
                sweep = Sweep(
                    start=Operands(x, weight, products + product * job.steps.out),
                    bias=weight,
                    sites=job.sites,
                    site_count=number.value,
                    taps=job.taps,
                    tap_count=minimum(job.partial, depth - first),
                    is_first=first.equals(0),
                    is_last=0,
                    channels=weights.width,
                    groups=together,
                    group_step=job.steps,
                    line_step=Operands(0, 0, lanes * size),
                    depth=1,
                    streams=streams,
                    stream_count=job.ahead.streams,
                    weights_ahead=job.weights_ahead,
                )
                call_routine(job.tile, sweep)

    def transform_output(source: Value, bias: Value, place: Any, channels: Value) -> None:
        def read(i: int, j: int) -> Value:
            return load(
                opaque(source + j * job.steps.out) + i * across.products * job.steps.out,
                real,
                lanes,
            )

        image, channel, top, left = place
        for i, row in enumerate(transform(matrices(down).output, matrices(across).output, read)):
            nonfinite.value = fma(total(row), zero, nonfinite.value)
            with when(top + i * job.rows.spacing < block.rows):
                to = sums + offset((image, channel, top + i * job.rows.spacing, left), job.sums)
                for j, value in enumerate(row):
                    with when(left + j * job.columns.spacing < block.columns):
                        store(
                            to + j * job.columns.spacing * job.sums.columns, value + bias, channels
                        )

    first_input, inputs = start._replace(channels=at.groups * weights.inputs), weights.inputs
    stage(job.staging, task.x, staged, first_input, shape._replace(channels=inputs))
    has_huge = _holds_huge(job, staged, block, size)
    start_streams(job.ahead, job.grid, task, at, streams)
    for image, row, column in tiles():
        to = Cell(transformed + number.value * job.tile_steps.x)
        for rows in _cells(job.rows, row, block.rows, down.products, job.staged.rows):
            for columns in _cells(
                job.columns, column, block.columns, across.products, job.staged.columns
            ):
                for channel in loop(0, inputs * size, lanes * size):
                    x = staged + image * job.staged.images + channel
                    transform_input(x, rows, columns, to.value + channel)
                to.value += inputs * size

    for output in loop(0, block.outputs, weights.width):
        checkpoint(task.watch)
        panel = at.groups * job.panels + (at.outputs + output) // weights.width
        multiply(first_panel(task.weights) + weights.start + panel * count * weights.product_bytes)
        biases = first_panel(task.weights) + (panel + 1) * weights.packed_panel_bytes
        channels = minimum(weights.width, block.outputs - output)
        for image, row, column in tiles():
            for lane in loop(0, channels, lanes):
                bias = load(biases + (lane - weights.width) * size, real, lanes)
                source = products + number.value * job.tile_steps.out + lane * size
                transform_output(source, bias, (image, output + lane, row, column), channels - lane)

    for redo in branches(has_huge | any_lane(nonfinite.value.bits())):
        if redo:
            store_record(task.scratch - MEMO_BYTES, 0)
            hand_over(task, job.direct, job.direct_details)
        else:
            finish(job.finishing, sums, task.out, start, shape)
