"""Bring a block's input into scratch: padded, converted, and laid out as a kernel wants it.

A complex channel becomes two real ones, the real part first.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import (
    Cell,
    Value,
    branches,
    constant,
    loop,
    loop_while,
    minimum,
    select,
    when,
)
from ...rules.axes import Axes
from ...rules.padding import FILLED, source_index
from .compiler import jitted, traced_routine
from .copy import Copy
from .records import call_routine, load_record


class Run(NamedTuple):
    """Evenly spaced padded positions that lie side by side in scratch."""

    position: int  # of the first, for output 0; negative in the leading padding
    cell: int  # where the first goes
    extra: int  # cells beyond those that a single tap would read


class StagedAxis(NamedTuple):
    size: int
    mode: int
    fill: Address  # the fill's real and imaginary parts, 8 bytes apart
    stride: int
    step: int  # positions between a run's cells: the stride, or 1
    advance: int  # cells between neighbouring outputs: 1, or the stride
    runs: Address  # the runs
    run_count: int


class Staging(NamedTuple):
    stager: Routine
    rows: StagedAxis
    columns: StagedAxis
    source: Axes
    staged: Axes
    parts: int  # 2 if the sum reads complex values
    imaginary: int  # bytes from a source value to its imaginary part; 0 if it has none
    convert: Routine  # a copy from the source's format
    fill: Routine  # a copy of one value in the staged format
    zero: Address  # one


class Stage(NamedTuple):
    staging: Address
    x: Address
    scratch: Address
    start: Axes  # the first image, real input channel, output row and output column
    shape: Axes
    keep_fill: int  # whether the scratch already holds this block's fill values


class _Segment(NamedTuple):
    """Cells that one strided read fills."""

    cell: Value
    cells: Value
    source: Value  # an index, or FILLED
    step: Value


def _is_inside(axis: Any, position: Value) -> Value:
    return (position >= 0) & (position < axis.size)


def _segment(axis: Any, position: Value, cell: Value, most: Value) -> _Segment:
    first, step, count = Cell(position), Cell(axis.step), Cell(axis.size - position)
    for inside in branches(_is_inside(axis, position)):
        if inside:
            with when(axis.step > 1):
                count.value = (count.value - 1) // axis.step + 1
            continue
        count.value, limit = constant(0), Cell(most)
        for _ in loop_while(lambda: count.value < limit.value):  # noqa: B023
            at = position + count.value * axis.step
            index = jitted(source_index, at, axis.size, axis.mode)
            first.value = select(count.value.equals(0), index, first.value)
            step.value = select(count.value <= 1, index - first.value, step.value)
            follows = ~_is_inside(axis, at) & index.equals(first.value + count.value * step.value)
            limit.value = select(follows, limit.value, 0)
            count.value += select(follows, 1, 0)
    return _Segment(cell, minimum(count.value, most), first.value, step.value)


def _segments(axis: Any, first_output: Value, outputs: Value) -> Iterator[_Segment]:
    for index in loop(0, axis.run_count):
        run = load_record(axis.runs, Run, index)
        done, cells = Cell(constant(0)), (outputs - 1) * axis.advance + 1 + run.extra
        for _ in loop_while(lambda: done.value < cells):  # noqa: B023
            position = run.position + first_output * axis.stride + done.value * axis.step
            segment = _segment(axis, position, run.cell + done.value, cells - done.value)
            yield segment
            done.value += segment.cells


def stage(
    staging: Value, x: Value, scratch: Value, start: Axes, shape: Axes, keep_fill: Any = 0
) -> None:
    """In traced code, stage one block."""
    block = Stage(staging, x, scratch, start, shape, keep_fill)
    call_routine(load_record(staging, Staging).stager, block)


@traced_routine(Stage)
def stager(block: Any) -> None:
    staging = load_record(block.staging, Staging)
    source, staged, parts = staging.source, staging.staged, staging.parts
    first_channel, channels = block.start.channels >> parts - 1, block.shape.channels >> parts - 1
    x = block.x + block.start.images * source.images + first_channel * source.channels
    for rows in _segments(staging.rows, block.start.rows, block.shape.rows):
        for columns in _segments(staging.columns, block.start.columns, block.shape.columns):
            # Rows are padded first, so a corner holds the columns' fill.
            fill = select(columns.source.equals(FILLED), staging.columns.fill, staging.rows.fill)
            is_filled = rows.source.equals(FILLED) | columns.source.equals(FILLED)
            origin = x + rows.source * source.rows + columns.source * source.columns
            strides = (*source[:2], rows.step * source.rows, columns.step * source.columns)
            to = block.scratch + rows.cell * staged.rows + columns.cell * staged.columns
            for part in loop(0, select(is_filled & (block.keep_fill > 0), 0, parts)):
                is_constant = is_filled | (part > staging.imaginary)
                value = select(is_filled, fill + 8 * part, staging.zero)
                piece = Copy(
                    Axes(block.shape.images, channels, rows.cells, columns.cells),
                    select(is_constant, value, origin + part * staging.imaginary),
                    Axes(*(select(is_constant, 0, stride) for stride in strides)),
                    to + part * staged.channels,
                    staged._replace(channels=staged.channels * parts),
                )
                call_routine(select(is_constant, staging.fill, staging.convert), piece)
