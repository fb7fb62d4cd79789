"""The sum of a locally connected layer, in the order of `summation`, traced for every device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..ir.trace import Cell, Value, fma, loop, minimum
from . import summation


class Filter(NamedTuple):
    """The real weights of one output, and where `summation.partial_sum` cuts them."""

    channels: int
    rows: int
    columns: int
    partial_channels: int
    partial_columns: int


def filter_of(channels: int, rows: int, columns: int) -> Filter:
    return Filter(channels, rows, columns, *summation.partial_sum(rows, columns))


def window_sums(
    shape: Any,
    zero: Value,
    read_x: Callable[[Value, Value, Value], Value],
    read_weights: Sequence[Callable[[Value], Value]],
) -> list[Value]:
    """For several outputs, the sum of `read_x(channel, row, column) * read_weight(tap)`."""
    totals = [Cell(zero.like(-0.0)) for _ in read_weights]  # which adds nothing, even to -0
    for first_channel in loop(0, shape.channels, shape.partial_channels):
        for first_column in loop(0, shape.columns, shape.partial_columns):
            partials = [Cell(zero) for _ in read_weights]
            channels = minimum(first_channel + shape.partial_channels, shape.channels)
            columns = minimum(first_column + shape.partial_columns, shape.columns)
            for channel in loop(first_channel, channels):
                for column in loop(first_column, columns):
                    for row in loop(0, shape.rows):
                        x = read_x(channel, row, column)
                        tap = (channel * shape.rows + row) * shape.columns + column
                        for partial, read_weight in zip(partials, read_weights, strict=True):
                            partial.value = fma(x, read_weight(tap), partial.value)
            for total, partial in zip(totals, partials, strict=True):
                total.value += partial.value
    return [total.value for total in totals]
