"""Bring a block's input into scratch: padded, converted, and laid out as a kernel wants it.

A complex channel becomes two real ones, the real part first.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...ir.layout import Address, Routine, flatten, rebuild
from ...ir.trace import (
    Cell,
    Value,
    branches,
    constant,
    loop,
    loop_while,
    maximum,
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
    fill: Address  # each side's real and imaginary parts, 8 bytes apart
    stride: int
    step: int  # positions between a run's cells: the stride, or 1
    advance: int  # cells between neighbouring outputs: 1, or the stride
    runs: Address  # the runs
    run_count: int


class StagedDepth(NamedTuple):
    """See `problem.arrays.Depth`."""

    taps: int  # 0 if x is no volume
    size: int = 0
    mode: int = 0
    fill: Address = 0
    stride: int = 0
    dilation: int = 0
    before: int = 0
    step: int = 0  # in bytes
    channels: int = 0
    outputs: int = 0
    volume_step: int = 0
    group_step: int = 0  # in scratch


class Staging(NamedTuple):
    stager: Routine
    rows: StagedAxis
    columns: StagedAxis
    depth: StagedDepth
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
    fill: Value


class _Two(NamedTuple):
    outer: Value
    inner: Value


class _Planes(NamedTuple):
    """Planes that one strided read fills, on two axes."""

    shape: _Two
    source: Value
    source_strides: _Two
    target: Value
    target_strides: _Two
    fill: Value  # 0 unless they lie in a volume's padding


def _fill_at(axis: Any, position: Value) -> Value:
    return axis.fill + select(position < 0, 0, 16)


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
            follows &= (at < 0).equals(position < 0)
            limit.value = select(follows, limit.value, 0)
            count.value += select(follows, 1, 0)
    return _Segment(
        cell, minimum(count.value, most), first.value, step.value, _fill_at(axis, position)
    )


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


def _planes(staging: Any, block: Any) -> Iterator[_Planes]:
    """All of an image's block at once. Of a volume's, its groups at one depth of one window."""
    source, staged, parts, depth = staging.source, staging.staged, staging.parts, staging.depth
    first, channels = (axes.channels >> parts - 1 for axes in (block.start, block.shape))
    steps, group = _Two(staged.images, staged.channels * parts), depth.taps * depth.channels
    x = block.x + block.start.images * source.images + first * source.channels
    whole = _Planes(
        _Two(block.shape.images, channels), x, _Two(*source[:2]), block.scratch, steps, constant(0)
    )
    for image in loop(0, select(depth.taps > 0, block.shape.images, 1)):
        for tap in loop(0, maximum(depth.taps, 1)):
            found = [Cell(word) for word in flatten(whole)]
            with when(depth.taps > 0):
                number = block.start.images + image
                volume = block.x + number // depth.outputs * depth.volume_step
                position = (
                    number % depth.outputs * depth.stride + tap * depth.dilation - depth.before
                )
                index = jitted(source_index, position, depth.size, depth.mode)
                planes = _Planes(
                    shape=_Two(channels // group, depth.channels),
                    source=volume + index * depth.step + first // depth.taps * source.channels,
                    source_strides=_Two(depth.channels * source.channels, source.channels),
                    target=block.scratch + image * steps[0] + tap * depth.channels * steps[1],
                    target_strides=_Two(depth.group_step, steps[1]),
                    fill=select(index.equals(FILLED), _fill_at(depth, position), 0),
                )
                for cell, word in zip(found, flatten(planes), strict=True):
                    cell.value = word
            yield rebuild((cell.value for cell in found), _Planes)


@traced_routine(Stage)
def stager(block: Any) -> None:
    staging = load_record(block.staging, Staging)
    source, staged = staging.source, staging.staged
    for rows in _segments(staging.rows, block.start.rows, block.shape.rows):
        for columns in _segments(staging.columns, block.start.columns, block.shape.columns):
            is_border = rows.source.equals(FILLED) | columns.source.equals(FILLED)
            corner = rows.source * source.rows + columns.source * source.columns
            steps = rows.step * source.rows, columns.step * source.columns
            to = rows.cell * staged.rows + columns.cell * staged.columns
            for planes in _planes(staging, block):
                # Earlier axes are padded first, so a corner holds the last one's fill.
                fill = select(rows.source.equals(FILLED), rows.fill, planes.fill)
                fill = select(columns.source.equals(FILLED), columns.fill, fill)
                for part in loop(0, select(is_border & (block.keep_fill > 0), 0, staging.parts)):
                    is_constant = fill.differs(0) | (part > staging.imaginary)
                    value = select(fill.differs(0), fill + 8 * part, staging.zero)
                    strides = *planes.source_strides, *steps
                    piece = Copy(
                        Axes(*planes.shape, rows.cells, columns.cells),
                        select(
                            is_constant, value, planes.source + corner + part * staging.imaginary
                        ),
                        Axes(*(select(is_constant, 0, stride) for stride in strides)),
                        planes.target + to + part * staged.channels,
                        Axes(*planes.target_strides, *staged[2:]),
                    )
                    call_routine(select(is_constant, staging.fill, staging.convert), piece)
