"""Large depthwise kernels on small maps, with windows that stop at the image's edge.

A lane holds a channel, and a block's whole planes are staged with no padding. A broad kernel's
partial sums are its columns, so one column of x can serve a *run* of outputs in a row.
"""

import itertools
from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import F64, Cell, Value, branches, constant, fma, loop, minimum, when
from ...rules.axes import Axes, offset
from ..engine import target
from ..engine.blocks import Grid, locate, tile_starts
from ..engine.copy import Copy
from ..engine.finish import finish
from ..engine.interrupts import checkpoint
from ..engine.launch import hand_over, task_routine
from ..engine.memory import load, opaque, store
from ..engine.pack import first_panel
from ..engine.records import call_routine, load_record
from ..engine.target import VECTOR_BYTES

RUNS = 4, 6, 8  # the lengths that are compiled


class ClippedWindow(NamedTuple):
    """One output's taps along an axis, without those in zero padding."""

    first: int  # may lie past the kernel's end,
    stop: int  # and this before its start
    cells: Address  # tap 0's entry in a table of each padded position's offset in scratch


class Windows(NamedTuple):
    grid: Grid
    rows: Address  # a `ClippedWindow` for each output
    columns: Address
    tap_steps: Axes  # bytes between two taps' entries
    height: int  # of the kernel
    width: int
    run: int
    spacing: int  # between a run's outputs
    shift: int  # kernel columns from one of them to the next
    masks: Address  # a vector of ones for each kernel column, between vectors of zeros
    x_shape: Axes
    x: Axes
    convert: Routine
    staged: Axes
    sums_at: int  # in scratch
    sums: Axes
    finishing: Address
    direct: Routine  # which takes over if a weight is not finite, since padding then counts
    direct_details: Address


def _sum_run(job: Any, x: Value, kernel: Value, place: Any, outputs: Value, length: int) -> Any:
    """The sums of `outputs` outputs from `place` on, in `length` vectors.

    Under the `i`th output lies the kernel's column `i * shift` to the left of the first's. Where
    that is outside the kernel, the weights read are others or a margin, and a mask drops them.
    """
    lanes, (row, column) = target.lanes(8), place
    rows = load_record(job.rows, ClippedWindow, row)
    columns = load_record(job.columns, ClippedWindow, column)
    last = load_record(job.columns, ClippedWindow, column + (outputs - 1) * job.spacing)
    lags = [opaque(minimum(outputs - 1, i) * job.shift * -VECTOR_BYTES) for i in range(length)]
    totals = [Cell(constant(0, F64, lanes)) for _ in lags]
    for v in loop(columns.first, last.stop + (outputs - 1) * job.shift):
        x_column = opaque(x + load_record(columns.cells + v * job.tap_steps.columns, int))
        partials = [Cell(constant(0, F64, lanes)) for _ in lags]
        for u in loop(rows.first, rows.stop):
            value = load(
                x_column + load_record(rows.cells + u * job.tap_steps.rows, int), F64, lanes
            )
            weights = opaque(kernel + (u * job.width + v) * VECTOR_BYTES)
            for partial, lag in zip(partials, lags, strict=True):
                partial.value = fma(value, load(weights + lag, F64, lanes), partial.value)
        masks = opaque(job.masks + v * VECTOR_BYTES)
        for total, partial, lag in zip(totals, partials, lags, strict=True):
            total.value += (partial.value.bits() & load(masks + lag, F64, lanes).bits()).as_float()
    bias = load(kernel + job.height * job.width * VECTOR_BYTES, F64, lanes)
    return [total.value + bias for total in totals]


def _sum_block(job: Any, task: Any) -> None:
    at, block = locate(job.grid, task.number)
    start, shape, lanes = Axes(*at[1:]), Axes(*block[1:]), target.lanes(8)
    planes, sums = task.x + offset(start[:2], job.x[:2]), task.scratch + job.sums_at
    whole = Axes(*shape[:2], *job.x_shape[2:])
    call_routine(job.convert, Copy(whole, planes, job.x, task.scratch, job.staged))

    def sum_row(image: Value, channel: Value, row: Value) -> None:
        x = task.scratch + offset((image, channel), job.staged[:2])
        panel_bytes = (job.height * job.width + 1) * VECTOR_BYTES
        kernel = first_panel(task.weights) + (at.groups + channel) // lanes * panel_bytes
        for column in tile_starts(0, block.columns, job.spacing, job.run):
            checkpoint(task.watch)
            outputs = minimum((block.columns - column - 1) // job.spacing + 1, job.run)
            place = at.rows + row, at.columns + column
            for shorter, length in itertools.pairwise([0, *RUNS]):
                with when((outputs > shorter) & (outputs <= length)):
                    for i, total in enumerate(_sum_run(job, x, kernel, place, outputs, length)):
                        with when(outputs > i):
                            index = image, channel, row, column + i * job.spacing
                            store(sums + offset(index, job.sums), total)

    for channel in loop(0, block.groups, lanes):
        for image in loop(0, block.images):
            for row in loop(0, block.rows):
                sum_row(image, channel, row)
    finish(job.finishing, sums, task.out, start, shape)


@task_routine("x", "weights", "out")
def windows(task: Any) -> None:
    job = load_record(task.details, Windows)
    for is_finite in branches(load_record(task.weights, int).equals(0)):
        if is_finite:
            _sum_block(job, task)
        else:
            hand_over(task, job.direct, job.direct_details)
