"""Lay weights out as the tiles read them.

The first word is set if a weight is NaN or infinite. From the next cache line on come
panels, one for each group and each `width` output channels. A panel has a
row of `width` values for each tap, in the weight's own order, and a last row for the bias. A panel
with too few channels repeats them.
"""

from typing import Any, NamedTuple

from ..trace import FLOATS, Cell, Value, constant, fma, loop, minimum, when
from . import target
from .compiler import traced_routine
from .copy import Axes, Copy
from .launch import Task
from .memory import any_lane, load, store
from .records import call_routine, load_record
from .target import LINE_BYTES

HEADER_BYTES = LINE_BYTES  # at most


def first_panel(packed: Value) -> Value:
    return (packed & -LINE_BYTES) + LINE_BYTES


class Packing(NamedTuple):
    groups: int
    outputs: int  # in each group
    taps: int
    width: int
    weight_size: int
    weight_stride: int  # between output channels; 0 if they share one kernel
    bias_stride: int
    group_block: int  # groups in each task
    convert: int
    flags_nonfinite: int


def _flag_nonfinite(start: Value, stop: Value, flag: Value, size: int) -> None:
    lanes = target.lanes(size)
    zero = constant(0, FLOATS[size], lanes)
    seen = Cell(zero.bits())
    for address in loop(start, stop, target.VECTOR_BYTES):
        seen.value |= fma(load(address, FLOATS[size], lanes), zero, zero).bits()  # +0 if finite
    with when(any_lane(seen.value)):
        store(flag, constant(1))


@traced_routine(Task)
def pack(task: Any, size: int) -> None:
    """Fill one panel of each of some groups. `task.x` is the weight and `task.weights` the bias."""
    p = load_record(task.details, Packing)
    panels = (p.outputs + p.width - 1) // p.width
    group, panel = task.number // panels * p.group_block, task.number % panels
    groups = minimum(p.group_block, p.groups - group)
    channels = minimum(p.width, p.outputs - panel * p.width)
    channel, row_bytes = group * p.outputs + panel * p.width, p.width * size
    panel_bytes = (p.taps + 1) * row_bytes
    first = first_panel(task.out) + (group * panels + panel) * panel_bytes
    packed = Axes(0, panels * panel_bytes, row_bytes, size)
    for lane in loop(0, p.width, channels):
        for source, stride, row, rows in (
            (task.x, p.weight_stride, 0, p.taps),
            (task.weights, p.bias_stride, p.taps, 1),
        ):
            shape = Axes(1, groups, rows, minimum(channels, p.width - lane))
            strides = Axes(0, p.outputs * stride, p.weight_size, stride)
            to = first + row * row_bytes + lane * size
            call_routine(p.convert, Copy(shape, source + channel * stride, strides, to, packed))
    for index in loop(0, groups * p.flags_nonfinite):
        start = first + index * packed.channels
        _flag_nonfinite(start, start + p.taps * row_bytes, task.out, size)
