"""A block of a weight's gradient, summed over one split of the pixels, a chunk at a time.

The shapes alone fix the chunks and the splits, and with them the order of summation. How the
weight is cut into blocks, which follows the thread count, changes no bit.
"""

from typing import Any, NamedTuple

from ...ir.trace import Value, branches, loop, minimum, select, when
from ...rules.axes import Axes, offset
from ..engine.blocks import Grid, locate
from ..engine.copy import Copy
from ..engine.interrupts import checkpoint
from ..engine.launch import MEMO_BYTES, task_routine
from ..engine.records import call_routine, load_record, store_record
from ..engine.stage import Stage
from ..engine.target import VECTOR_BYTES
from ..engine.tiles import TAP_BYTES, Operands, Sweep, Tap
from .dot_tile import Dots, Steps, add_lanes

CHAIN_PIXELS = 128  # in one partial sum of an outer tile


class Factor(NamedTuple):
    """The input, or the output's gradient."""

    staging: int  # 0 if it is read where it lies
    scratch: int  # an offset in bytes
    strides: Axes  # between neighbouring outputs' values
    channels: int  # staged at once


class Shift(NamedTuple):
    """Where one tap of the kernel lies in the staged input, and in the sums."""

    x: int
    sums: int


class Results(NamedTuple):
    """The splits' sums, one weight after another."""

    start: int  # the offset of the first tap, which `flip` moves
    split: int
    strides: Axes


def result_offset(results: Any, whole: Any, at: Any) -> Value:
    place = at.groups * whole.outputs + at.outputs, at.rows, 0, 0
    return results.start + at.images * results.split + offset(place, results.strides)


class WeightGrad(NamedTuple):
    grid: Grid  # of outputs, splits as images, groups, and inputs as rows
    chunks: Grid  # of images, rows and columns
    chunk_count: int
    stage: int
    x: Factor
    grad: Factor
    pixels: int  # the offset in scratch of an outer tile's table
    copy: int
    zero: int
    cleared: int  # values at the start of scratch
    sums: int  # an offset in scratch
    sums_strides: Axes  # as a weight's axes
    kernel_rows: int
    kernel_columns: int
    out: Results
    tile: int
    taps: int  # a dot tile's taps, or an outer tile's sites
    taps_per_channel: int
    # For a dot tile:
    walk: int = 0
    vector_sums: int = 0  # for each output channel, how many vectors' lanes are added at the end
    # For an outer tile:
    width: int = 0  # channels in its lanes
    across_inputs: int = False  # whether those are inputs, and its sites are outputs
    shifts: int = 0  # it sweeps once for each
    shift_count: int = 1


def _by_role(job: Any, of_x: Any, of_grad: Any) -> list[Value]:
    """That of the factor which an outer tile broadcasts, then that of the one in its lanes."""
    return [select(job.across_inputs > 0, *pair) for pair in ((of_grad, of_x), (of_x, of_grad))]


def _list_pixels(job: Any, table: Value, chunk: Any) -> None:
    for image in loop(0, chunk.images):
        for row in loop(0, chunk.rows):
            for column in loop(0, chunk.columns):
                offsets = (offset((image, 0, row, column), f.strides) for f in (job.x, job.grad))
                index = (image * chunk.rows + row) * chunk.columns + column
                store_record(table, Tap(*_by_role(job, *offsets)), index)


def _sweep(
    job: Any, start: Any, table: Value, size: Any, pixels: Value, is_first: Value, watch: Value
) -> None:
    """Outer tiles with their roles turned: a site is part of the weight, and a tap is a pixel."""
    scalars, vectors = _by_role(job, start.x, start.weight)
    others, channels = _by_role(job, size.rows, size.outputs)
    pitch, value = _by_role(job, job.x.strides.channels, job.grad.strides.channels)
    step = Operands(others * pitch, channels * value, size.outputs * job.sums_strides.images)
    chains = (pixels + CHAIN_PIXELS - 1) // CHAIN_PIXELS
    for lane in loop(0, channels, job.width):
        for chain in loop(0, chains):
            checkpoint(watch)
            first, end = (pixels * (chain + i) // chains for i in (0, 1))
            for index in loop(0, job.shift_count):
                shift, skipped = load_record(job.shifts, Shift, index), lane * value
                sweep = Sweep(
                    start=Operands(
                        scalars, vectors + shift.x + skipped, start.out + shift.sums + skipped
                    ),
                    bias=vectors,  # read, but never added
                    sites=job.taps,
                    site_count=others * job.taps_per_channel,
                    taps=table + first * TAP_BYTES,
                    tap_count=end - first,
                    is_first=is_first & chain.equals(0),
                    is_last=0,
                    channels=channels - lane,
                    groups=size.groups,
                    group_step=step,
                    line_step=Operands(0, 0, VECTOR_BYTES),
                    depth=1,
                    streams=0,
                    stream_count=0,
                )
                call_routine(job.tile, sweep)


def _add_chunk(job: Any, task: Any, at: Any, size: Any, number: Value, is_first: Value) -> None:
    whole, memo = job.grid.whole, task.scratch - MEMO_BYTES
    place, chunk = locate(job.chunks, number)
    # A thread's scratch keeps its table of pixels, and its fill, from one chunk to the next.
    notes = (chunk.images, chunk.rows, chunk.columns), (size.groups * size.rows, *place[3:])
    last = [load_record(memo, int, i) for i in range(6)]
    same = [now.equals(then) for now, then in zip([*notes[0], *notes[1]], last, strict=True)]
    same_shape = same[0] & same[1] & same[2]
    store_record(memo, notes)

    addresses = []
    for factor, source, first, channels, has_fill in (
        (
            job.x,
            task.x,
            at.groups * whole.rows + at.rows,
            size.rows,
            same_shape & same[3] & same[4] & same[5],
        ),
        (job.grad, task.grad, at.groups * whole.outputs + at.outputs, size.outputs, 1),
    ):
        start = Axes(place.images, first, place.rows, place.columns)
        shape = Axes(chunk.images, size.groups * channels, chunk.rows, chunk.columns)
        staged, is_staged = task.scratch + factor.scratch, factor.staging.differs(0)
        for done in loop(0, select(is_staged, shape.channels, 0), factor.channels):
            part = (
                staged + done * factor.strides.channels,
                start._replace(channels=first + done),
                shape._replace(channels=minimum(factor.channels, shape.channels - done)),
            )
            call_routine(job.stage, Stage(factor.staging, source, *part, has_fill))
        addresses.append(select(is_staged, staged, source + offset(start, factor.strides)))

    x, grad = addresses
    sums, table = task.scratch + job.sums, task.scratch + job.pixels
    for has_walk in branches(job.walk.differs(0)):
        if has_walk:
            dots = Dots(
                walk=job.walk,
                start=Steps(x, grad),
                sums=sums,
                taps=job.taps,
                tap_count=size.rows * job.taps_per_channel,
                groups=size.groups,
                outputs=size.outputs,
                images=chunk.images,
                rows=chunk.rows,
                columns=chunk.columns,
                is_first=is_first,
                watch=task.watch,
            )
            call_routine(job.tile, dots)
        else:
            with when(~same_shape):
                _list_pixels(job, table, chunk)
            pixels = chunk.images * chunk.rows * chunk.columns
            _sweep(job, Operands(x, grad, sums), table, size, pixels, is_first, task.watch)


@task_routine("x", "grad", "sums")
def weight_grad(task: Any, value_size: int) -> None:
    """`task.sums` has one weight for each split."""
    job = load_record(task.details, WeightGrad)
    whole, sums = job.grid.whole, task.scratch + job.sums
    at, size = locate(job.grid, task.number)
    with when(load_record(task.scratch - MEMO_BYTES, int).equals(0)):
        # Tiles also multiply leftover bytes, which may be subnormals, slow on some chips.
        cells, still = Axes(1, 1, 1, job.cleared), Axes(0, 0, 0, 0)
        call_routine(
            job.copy, Copy(cells, job.zero, still, task.scratch, Axes(0, 0, 0, value_size))
        )

    first, end = (job.chunk_count * (at.images + i) // whole.images for i in (0, 1))
    for number in loop(first, end):
        checkpoint(task.watch)
        _add_chunk(job, task, at, size, number, number.equals(first))

    channels = size.groups * size.outputs
    add_lanes(sums, channels * job.vector_sums, value_size)
    to = task.sums + result_offset(job.out, whole, at)
    shape = Axes(channels, size.rows, job.kernel_rows, job.kernel_columns)
    call_routine(job.copy, Copy(shape, sums, job.sums_strides, to, job.out.strides))
