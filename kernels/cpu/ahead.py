"""Prefetch what comes next, a few cache lines for each tile, so that memory and FMAs overlap."""

from typing import NamedTuple

from ..trace import Operand, Value, loop, minimum
from .memory import prefetch, store
from .records import load_record, size_of, store_record


class Footprint(NamedTuple):
    """The cache lines of a block, as offsets from its origin."""

    offsets: int  # the address of the first
    end: int
    pace: int  # bytes of offsets for each tile


class _Stream(NamedTuple):
    left: Footprint
    origin: int


STREAM_BYTES = size_of(_Stream)


def start_stream(streams: Value, index: int, footprint: Footprint, origin: Operand) -> None:
    store_record(streams, (footprint, origin), index)


def advance(streams: Value, count: Value) -> None:
    for address in loop(streams, streams + count * STREAM_BYTES, STREAM_BYTES):
        left, origin = load_record(address, _Stream)
        stop = minimum(left.offsets + left.pace, left.end)
        for entry in loop(left.offsets, stop, 8):
            prefetch(origin + load_record(entry, int))
        store(address, stop)
