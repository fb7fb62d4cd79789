"""Cut an output into blocks, one for each task."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...ir.trace import Cell, Operand, Value, constant, loop, minimum, when


class Extent(NamedTuple):
    """A size or a position in the output. `outputs` counts channels within a group."""

    outputs: int
    images: int
    groups: int
    rows: int
    columns: int


class Grid(NamedTuple):
    whole: Extent
    block: Extent


def locate(grid: Any, number: Value) -> tuple[Any, Any]:
    """In traced code, the `Extent`s of where block `number` starts and of its size."""
    rest, starts, sizes = Cell(number), [], []
    for whole, block in zip(grid.whole[::-1], grid.block[::-1], strict=True):
        start = Cell(constant(0))
        with when(block < whole):  # divisions are slow, and small jobs need none
            count = (whole + block - 1) // block
            start.value, rest.value = rest.value % count * block, rest.value // count
        starts.append(start.value)
        sizes.append(minimum(block, whole - start.value))
    return Extent(*starts[::-1]), Extent(*sizes[::-1])


def tile_starts(start: Operand, stop: Value, spacing: Value, length: int) -> Iterator[Value]:
    """In traced code, the starts of tiles of `length` outputs, `spacing` apart, over a range."""
    for first in loop(start, stop, spacing * length):
        yield from loop(first, minimum(first + spacing, stop))
