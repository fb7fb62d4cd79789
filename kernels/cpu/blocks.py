"""Cut an output into blocks, one for each task."""

from typing import NamedTuple

from .compiler import helper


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


@helper
def _cut(number: int, whole: int, block: int) -> tuple[int, int, int]:
    if block >= whole:
        return number, 0, whole
    count = (whole + block - 1) // block
    start = number % count * block
    return number // count, start, min(block, whole - start)


@helper
def locate(grid: Grid, number: int) -> tuple[Extent, Extent]:
    """Where block `number` starts, and its size."""
    whole, block = grid
    number, column, columns = _cut(number, whole.columns, block.columns)
    number, row, rows = _cut(number, whole.rows, block.rows)
    number, group, groups = _cut(number, whole.groups, block.groups)
    number, image, images = _cut(number, whole.images, block.images)
    number, output, outputs = _cut(number, whole.outputs, block.outputs)
    return Extent(output, image, group, row, column), Extent(outputs, images, groups, rows, columns)
