"""Lay weights out as the tiles read them.

The first word is set if a weight is NaN or infinite. From the next cache line on come
panels, one for each group and each `width` output channels. A panel has a
row of `width` values for each tap, in the weight's own order, and a last row for the bias. A panel
with too few channels repeats them.
"""

from functools import reduce
from typing import Any, NamedTuple

from ..trace import FLOATS, Cell, Value, constant, fma, loop, when
from . import target
from .compiler import helper, routine, traced_routine
from .copy import Axes, Copy
from .launch import Task
from .memory import load, store
from .records import invoke, reader
from .target import LINE_BYTES

HEADER_BYTES = LINE_BYTES  # at most


@helper
def first_panel(packed: int) -> int:
    return packed + LINE_BYTES - packed % LINE_BYTES


class Packing(NamedTuple):
    groups: int
    outputs: int  # in each group
    taps: int
    width: int
    size: int  # of a packed value
    weight_size: int
    weight_stride: int  # between output channels; 0 if they share one kernel
    bias_stride: int
    group_block: int  # groups in each task
    convert: int
    check: int  # 0 if nothing needs to know whether the weights are finite


class Check(NamedTuple):
    start: int
    stop: int
    flag: int


_read_packing = reader(Packing)


@traced_routine(Check)
def flag_nonfinite(span: Any, size: int) -> None:
    lanes = target.lanes(size)
    zero = constant(0, FLOATS[size], lanes)
    seen = Cell(zero.bits())
    for address in loop(span.start, span.stop, target.VECTOR_BYTES):
        values: Value = load(address, FLOATS[size], lanes)
        seen.value |= fma(values, zero, zero).bits()  # +0 unless the value is NaN or infinite
    with when(~reduce(Value.__or__, (seen.value[lane] for lane in range(lanes))).equals(0)):
        store(span.flag, constant(1))


@routine(Task)
def pack(task: Task) -> None:
    """Fill one panel of each of some groups. `task.x` is the weight and `task.weights` the bias."""
    p = _read_packing(task.details, 0)
    panels = (p.outputs + p.width - 1) // p.width
    group, panel = task.number // panels * p.group_block, task.number % panels
    groups, channels = (
        min(p.group_block, p.groups - group),
        min(p.width, p.outputs - panel * p.width),
    )
    channel, row_bytes = group * p.outputs + panel * p.width, p.width * p.size
    panel_bytes = (p.taps + 1) * row_bytes
    first = first_panel(task.out) + (group * panels + panel) * panel_bytes
    packed = Axes(0, panels * panel_bytes, row_bytes, p.size)
    for lane in range(0, p.width, channels):
        count, to = min(channels, p.width - lane), first + lane * p.size
        strides = Axes(0, p.outputs * p.weight_stride, p.weight_size, p.weight_stride)
        source = task.x + channel * p.weight_stride
        invoke(p.convert, Copy(Axes(1, groups, p.taps, count), source, strides, to, packed))
        strides = Axes(0, p.outputs * p.bias_stride, 0, p.bias_stride)
        source, to = task.weights + channel * p.bias_stride, to + p.taps * row_bytes
        invoke(p.convert, Copy(Axes(1, groups, 1, count), source, strides, to, packed))
    if p.check:
        for index in range(groups):
            start = first + index * packed.channels
            invoke(p.check, Check(start, start + p.taps * row_bytes, task.out))
