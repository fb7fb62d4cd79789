"""The register tile for a weight's gradient where channels are too few to fill a vector."""

from typing import Any, NamedTuple

from ...ir.layout import Address
from ...ir.trace import FLOATS, Cell, Value, constant, fma, loop, select, shuffle, when
from ...rules.axes import offset
from ..engine import target
from ..engine.compiler import traced_routine
from ..engine.interrupts import checkpoint
from ..engine.memory import load, opaque, prefetch, store
from ..engine.records import load_record
from .splits import Products, Strided

# A tap takes two registers: its sum, and the input row that it reads.
MOST_TAPS = (target.REGISTERS - 2) // 2
# Hardware does not see that a walk down many rows is about to move on along them.
_AHEAD_BYTES = 3 * target.LINE_BYTES


class DotTiling(NamedTuple):
    taps: Address  # offsets in the input; each is the top of `depth` taps
    taps_per_input: int


def _moved(factor: Any, *index: Any) -> Any:
    return Strided(factor.address + offset(index, factor.strides), factor.strides)


def _walk_down(
    sums: list[list[Cell]], taps: list[Value], x: Any, grad: Any, rows: Value, count: Value
) -> None:
    """sums[v][u] += grad[i] * x[i + u, v] down one column, loading each input row once."""
    model, depth = sums[0][0].value, len(sums[0])
    x_row, grad_row = Cell(x.address), Cell(grad.address)
    ring = [[Cell(model.like(0)) for _ in range(depth)] for _ in taps]

    def read(address: Value) -> Value:
        # Lanes beyond the edge are zero in both factors, so that no NaN comes in through them.
        return load(address, model.element, model.lanes, count)

    def read_row(slot: int) -> None:
        for held, tap in zip(ring, taps, strict=True):
            held[slot % depth].value = read(x_row.value + tap)
        x_row.value = opaque(x_row.value + x.strides.rows)

    for slot in range(depth - 1):
        read_row(slot)
    for row in loop(0, rows, depth):
        for turn in range(depth):
            with when(row + turn < rows):
                read_row(turn + depth - 1)
                factor = read(grad_row.value)
                if depth < 8:  # a deeper tile has work enough to wait with
                    prefetch(grad_row.value + _AHEAD_BYTES)
                grad_row.value = opaque(grad_row.value + grad.strides.rows)
                for u in range(depth):
                    for column, held in zip(sums, ring, strict=True):
                        value = held[(turn + u) % depth].value
                        column[u].value = fma(value, factor, column[u].value)


@traced_routine(Products)
def dot_tile(job: Any, size: int, depth: int, width: int, across_groups: bool) -> None:
    """sums[group, output, tap] += grad[pixel] * x[pixel + tap], each lane on its own.

    A lane is a depthwise group, or else a pixel of a row. Then each sum takes a whole vector, until
    the last chunk adds its lanes.
    """
    real, lanes, block, chunk = FLOATS[size], target.lanes(size), job.block, job.chunk
    tiling = load_record(job.tiling, DotTiling)
    group_lanes, pixel_lanes = (lanes, 1) if across_groups else (1, lanes)
    output_bytes, tap_bytes = (job.sums.strides[axis] * pixel_lanes for axis in (0, 2))

    def tile(group: Value, output: Value, first: Value) -> None:
        taps = [load_record(tiling.taps, int, first + v) for v in range(width)]
        sums = [[Cell(constant(0, real, lanes)) for _ in range(depth)] for _ in taps]
        for image in loop(0, chunk.images):
            for column in loop(0, chunk.columns, pixel_lanes):
                x = _moved(job.x, image, group * block.rows, 0, column)
                grad = _moved(job.grad, image, output, 0, column)
                count = block.groups - group if across_groups else chunk.columns - column
                _walk_down(sums, taps, x, grad, chunk.rows, count)
        out = job.sums.address + output * output_bytes + first * depth * tap_bytes
        for total in (cell.value for column in sums for cell in column):
            store(out, total + select(job.is_first > 0, 0, load(out, real, lanes)))
            out = opaque(out + tap_bytes)

    for group in loop(0, block.groups, group_lanes):
        for output in loop(group * block.outputs, (group + 1) * block.outputs):
            for first in loop(0, block.rows * tiling.taps_per_input, width):
                checkpoint(job.watch)
                tile(group, output, first)
    if not across_groups:
        with when(job.is_last > 0):
            count = block.groups * block.outputs * output_bytes // target.VECTOR_BYTES
            _add_lanes(job.sums.address, count, size)


def _add_lanes(sums: Value, count: Value, size: int) -> None:
    """Replace `count` vectors, rounded up to a square of them, with the sum of each one's lanes."""
    lanes = target.lanes(size)
    for first in loop(0, count, lanes):
        row = [load(sums + (first + i) * lanes * size, FLOATS[size], lanes) for i in range(lanes)]
        while len(row) > 1:
            row = [
                shuffle(a, b, range(0, 2 * lanes, 2)) + shuffle(a, b, range(1, 2 * lanes, 2))
                for a, b in zip(row[::2], row[1::2], strict=True)
            ]
        store(sums + first * size, row[0])
