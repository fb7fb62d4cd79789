"""Prefetch what comes next, a few cache lines for each tile, so that memory and FMAs overlap."""

from typing import Any, NamedTuple

from ...ir.layout import Address, size_of
from ...ir.trace import Value, loop, minimum, select, when
from ...rules.axes import offset
from .blocks import Extent, locate
from .memory import prefetch, store
from .records import load_record, store_record


class Footprint(NamedTuple):
    """The cache lines of a block, as offsets from its origin."""

    offsets: Address  # the first
    end: Address
    pace: int  # bytes of offsets for each tile


class Ahead(NamedTuple):
    """What to prefetch: the first `streams` of these footprints."""

    streams: int
    x: Footprint  # of the next block
    out: Footprint  # of this one, or the next
    out_is_next: int
    x_step: Extent  # bytes that a block's origin moves with its position
    out_step: Extent


class _Stream(NamedTuple):
    left: Footprint
    origin: Address


STREAMS_BYTES = 2 * size_of(_Stream)


def start_streams(ahead: Any, grid: Any, task: Any, at: Any, streams: Value) -> None:
    with when(ahead.streams > 0):
        following, _ = locate(grid, task.number + 1)
        store_record(streams, (ahead.x, task.x + offset(following, ahead.x_step)), 0)
        out = select(ahead.out_is_next > 0, *(offset(b, ahead.out_step) for b in (following, at)))
        store_record(streams, (ahead.out, task.out + out), 1)


def advance(streams: Value, count: Value) -> None:
    for address in loop(streams, streams + count * size_of(_Stream), size_of(_Stream)):
        left, origin = load_record(address, _Stream)
        stop = minimum(left.offsets + left.pace, left.end)
        for entry in loop(left.offsets, stop, 8):
            prefetch(origin + load_record(entry, int))
        store(address, stop)
