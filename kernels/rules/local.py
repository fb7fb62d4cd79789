"""Sums over whole windows in the order of `summation`, traced for every device."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..ir.trace import F64, Cell, Value, branches, loop, minimum
from . import summation


class Filter(NamedTuple):
    """The real weights of one output, and how `summation` sums them."""

    channels: int
    rows: int
    columns: int
    partial_channels: int
    partial_columns: int
    is_compensated: int


def filter_of(channels: int, rows: int, columns: int, is_compensated: bool) -> Filter:
    partial = summation.partial_sum(channels, rows, columns, is_compensated)
    return Filter(channels, rows, columns, *partial, is_compensated)


def ordered_sums(
    shape: Any,
    zero: Value,
    count: int,
    factors: Callable[[Value, Value, Value], Iterable[tuple[Value, Value]]],
) -> list[Value]:
    """`count` sums side by side. `factors(channel, row, column)` gives each one's x and weight."""
    totals = [Cell(zero.like(-0.0)) for _ in range(count)]  # which adds nothing, even to -0

    def add_partials(channels: tuple[Value, Value], columns: tuple[Value, Value]) -> None:
        for compensates in branches(shape.is_compensated > 0) if zero.element == F64 else [False]:
            chains = [summation.Chain(zero, compensates) for _ in totals]
            for channel in loop(*channels):
                for column in loop(*columns):
                    for row in loop(0, shape.rows):
                        for chain, pair in zip(chains, factors(channel, row, column), strict=True):
                            chain.add(*pair)
            for total, chain in zip(totals, chains, strict=True):
                total.value += chain.value

    for channel in loop(0, shape.channels, shape.partial_channels):
        for column in loop(0, shape.columns, shape.partial_columns):
            add_partials(
                (channel, minimum(channel + shape.partial_channels, shape.channels)),
                (column, minimum(column + shape.partial_columns, shape.columns)),
            )
    return [total.value for total in totals]


def window_sums(
    shape: Any,
    zero: Value,
    read_x: Callable[[Value, Value, Value], Value],
    read_weights: Sequence[Callable[[Value], Value]],
) -> list[Value]:
    """For several outputs, the sum of `read_x(channel, row, column) * read_weight(tap)`."""

    def factors(channel: Value, row: Value, column: Value) -> list[tuple[Value, Value]]:
        x, tap = read_x(channel, row, column), (channel * shape.rows + row) * shape.columns + column
        return [(x, read_weight(tap)) for read_weight in read_weights]

    return ordered_sums(shape, zero, len(read_weights), factors)
