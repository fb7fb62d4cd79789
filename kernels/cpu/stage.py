"""Bring a block's input into scratch: padded, converted, and laid out as a kernel wants it.

A complex channel becomes two real ones, the real part first.
"""

from typing import NamedTuple

from ..padding import FILLED, source_index
from .compiler import helper, routine
from .copy import Axes, Copy
from .records import invoke, reader


class Run(NamedTuple):
    """Evenly spaced padded positions that lie side by side in scratch."""

    position: int  # of the first, for output 0; negative in the leading padding
    cell: int  # where the first goes
    extra: int  # cells beyond those that a single tap would read


class Axis(NamedTuple):
    size: int
    mode: int
    fill: int  # the address of the fill's real and imaginary parts, 8 bytes apart
    stride: int
    step: int  # positions between a run's cells: the stride, or 1
    advance: int  # cells between neighbouring outputs: 1, or the stride
    runs: int  # the address of the runs
    run_count: int


class Staging(NamedTuple):
    rows: Axis
    columns: Axis
    source: Axes
    staged: Axes
    parts: int  # 2 if the sum reads complex values
    imaginary: int  # bytes from a source value to its imaginary part; 0 if it has none
    convert: int  # a copy from the source's format
    move: int  # a copy within the staged format
    zero: int  # the address of one


class Stage(NamedTuple):
    staging: int
    x: int
    scratch: int
    start: Axes  # the first image, real input channel, output row and output column
    shape: Axes
    keep_fill: int  # whether the scratch already holds this block's fill values


_read_staging, _read_run = reader(Staging), reader(Run)


@helper
def _segment(axis: Axis, position: int, cells: int) -> tuple[int, int, int]:
    """(index, step, count) of the longest stretch from `position` that is one strided read."""
    first = source_index(position, axis.size, axis.mode)
    if 0 <= position < axis.size:
        return first, axis.step, min(cells, (axis.size - 1 - first) // axis.step + 1)
    count, step = 1, 0
    while count < cells:
        position += axis.step
        if 0 <= position < axis.size:
            break
        index = source_index(position, axis.size, axis.mode)
        if count == 1:
            step = index - first
        if index != first + count * step:
            break
        count += 1
    return first, step, count


@helper
def _stage_rows(
    staging: Staging, block: Stage, row: int, row_step: int, rows: int, row_cell: int
) -> None:
    axis, source, staged, parts = staging.columns, staging.source, staging.staged, staging.parts
    x = block.x + block.start.images * source.images + row * source.rows
    x += block.start.channels // parts * source.channels
    to_strides = Axes(staged.images, staged.channels * parts, staged.rows, staged.columns)
    for index in range(axis.run_count):
        run = _read_run(axis.runs, index)
        position = run.position + block.start.columns * axis.stride
        cell, end = run.cell, run.cell + (block.shape.columns - 1) * axis.advance + 1 + run.extra
        while cell < end:
            column, step, count = _segment(axis, position, end - cell)
            if row == FILLED and axis.fill == staging.rows.fill:
                count = end - cell
            shape = Axes(block.shape.images, block.shape.channels // parts, rows, count)
            for part in range(parts):
                mover, strides = staging.move, Axes(0, 0, 0, 0)
                if row == FILLED or column == FILLED:
                    if block.keep_fill:
                        break
                    origin = (axis.fill if column == FILLED else staging.rows.fill) + 8 * part
                elif part and not staging.imaginary:
                    origin = staging.zero
                else:
                    mover = staging.convert
                    origin = x + column * source.columns + part * staging.imaginary
                    strides = Axes(
                        source.images,
                        source.channels,
                        row_step * source.rows,
                        step * source.columns,
                    )
                to = block.scratch + row_cell * staged.rows + cell * staged.columns
                invoke(mover, Copy(shape, origin, strides, to + part * staged.channels, to_strides))
            position += count * axis.step
            cell += count


@routine(Stage)
def stage(block: Stage) -> None:
    staging = _read_staging(block.staging, 0)
    axis = staging.rows
    for index in range(axis.run_count):
        run = _read_run(axis.runs, index)
        position = run.position + block.start.rows * axis.stride
        cell, end = run.cell, run.cell + (block.shape.rows - 1) * axis.advance + 1 + run.extra
        while cell < end:
            row, step, count = _segment(axis, position, end - cell)
            _stage_rows(staging, block, row, step, count, cell)
            position += count * axis.step
            cell += count
