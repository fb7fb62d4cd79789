"""The transpose of padding, for every device: add each padded line to the line that it copied."""

from typing import NamedTuple


class Lines(NamedTuple):
    """One row or column of every plane of an array. All four are in bytes."""

    start: int
    images: int
    channels: int
    cells: int


class Addition(NamedTuple):
    cells: int
    source: Lines  # in the buffer
    target: Lines
    into_out: int  # whether the target is in the result, not in the buffer too
