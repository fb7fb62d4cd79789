"""Lay weights out as the tiles read them.

The first word is set if a weight is NaN or infinite. From the next cache line on come
panels, one for each group and each `width` output channels. A panel has a
row of `width` values for each tap, in the weight's own order, and a last row for the bias. A panel
with too few channels repeats them.
"""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import FLOATS, Cell, Value, branches, constant, fma, loop, minimum, when
from ...rules.axes import Axes
from . import target
from .copy import Copy, vectors
from .gather import Gather
from .launch import task_routine
from .memory import any_lane, load, store
from .records import call_routine, load_record
from .target import LINE_BYTES

HEADER_BYTES = LINE_BYTES  # at most
_NOWHERE = Axes(0, 0, 0, 0)


def first_panel(packed: Value) -> Value:
    return (packed & -LINE_BYTES) + LINE_BYTES


class Source(NamedTuple):
    """How a weight lies in memory. An output channel's taps are `runs` evenly spaced runs."""

    start: int = 0
    runs: int = 1
    strides: Axes = (
        _NOWHERE  # between groups, runs, taps and output channels; 0 where a kernel is shared
    )
    turned: int = False  # whether each run is packed backwards
    gather: Routine = 0  # finds the taps instead, if they are not evenly spaced
    places: Address = 0


class Pack(NamedTuple):
    groups: int
    outputs: int  # in each group
    taps: int
    width: int
    source: Source
    bias_stride: int
    group_block: int  # groups in each task
    convert: Routine
    flags_nonfinite: int


def _flag_nonfinite(start: Value, stop: Value, flag: Value, size: int) -> None:
    lanes = target.lanes(size)
    zero = constant(0, FLOATS[size], lanes)
    seen = Cell(zero.bits())
    for i, count in vectors((stop - start) // size, lanes):
        values = load(start + i * size, FLOATS[size], lanes, count)
        seen.value |= fma(values, zero, zero).bits()  # +0 if finite
    with when(any_lane(seen.value)):
        store(flag, constant(1))


@task_routine("weight", "bias", "packed")
def pack(task: Any, size: int) -> None:
    """Fill one panel of each of some groups."""
    p = load_record(task.details, Pack)
    panels = (p.outputs + p.width - 1) // p.width
    group, panel = task.number // panels * p.group_block, task.number % panels
    groups = minimum(p.group_block, p.groups - group)
    channels = minimum(p.width, p.outputs - panel * p.width)
    channel, row_bytes = group * p.outputs + panel * p.width, p.width * size
    panel_bytes = (p.taps + 1) * row_bytes
    first = first_panel(task.packed) + (group * panels + panel) * panel_bytes
    (start, runs, strides, turned, gather, places), group_bytes = p.source, panels * panel_bytes
    run = p.taps // runs
    packed = Axes(group_bytes, run * row_bytes, (1 - 2 * turned) * row_bytes, size)
    weight = task.weight + start + group * strides[0] + panel * p.width * strides[3]
    biases = (
        task.bias + channel * p.bias_stride,
        Axes(p.outputs * p.bias_stride, 0, 0, p.bias_stride),
    )
    for lane in loop(0, p.width, channels):
        to, count = first + lane * size, minimum(channels, p.width - lane)
        top, last = to + turned * (run - 1) * row_bytes, to + p.taps * row_bytes
        for gathers in branches(gather.differs(0)):
            if gathers:
                call_routine(
                    gather,
                    Gather(places, task.weight, channel, count, groups, to, group_bytes, row_bytes),
                )
            else:
                call_routine(
                    p.convert, Copy(Axes(groups, runs, run, count), weight, strides, top, packed)
                )
        call_routine(p.convert, Copy(Axes(groups, 1, 1, count), *biases, last, packed))
    for index in loop(0, groups * p.flags_nonfinite):
        rows = first + index * group_bytes
        _flag_nonfinite(rows, rows + p.taps * row_bytes, task.packed, size)
