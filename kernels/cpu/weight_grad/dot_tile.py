"""The register tile for a weight's gradient where output channels are too few to fill a vector."""

from typing import Any, NamedTuple

from ...ir.trace import FLOATS, Cell, Value, constant, fma, loop, select, shuffle, when
from ..engine import target
from ..engine.compiler import traced_routine
from ..engine.interrupts import checkpoint
from ..engine.memory import load, opaque, prefetch, store
from ..engine.records import load_record


class Steps(NamedTuple):
    """An address, or a step in bytes, in the input and in the output's gradient."""

    x: int
    grad: int


class Walk(NamedTuple):
    """How a tile moves. A lane is a pixel of a row or, if `interleaved`, a depthwise group."""

    interleaved: int
    groups: Steps
    outputs: int  # in the gradient
    images: Steps
    rows: Steps
    columns: Steps
    group_sums: int
    output_sums: int
    tap_sums: int


class Dots(NamedTuple):
    walk: int
    start: Steps
    sums: int
    taps: int  # offsets in the input; each is the top of `depth` taps
    tap_count: int
    groups: int
    outputs: int
    images: int
    rows: int
    columns: int
    is_first: int  # later chunks add to what the sums hold
    watch: int


# A tap takes two registers: its sum, and the input row that it reads.
MOST_TAPS = (target.REGISTERS - 2) // 2
# Hardware does not see that a walk down many rows is about to move on along them.
_AHEAD_BYTES = 3 * target.LINE_BYTES


def _walk_down(
    sums: list[list[Cell]], xs: list[Value], at: Any, step: Any, rows: Value, count: Value
) -> None:
    """sums[v][u] += grad[i] * x[i + u, v] down one column, loading each input row once."""
    model, depth = sums[0][0].value, len(sums[0])
    x, grad = Cell(at.x), Cell(at.grad)
    ring = [[Cell(model.like(0)) for _ in range(depth)] for _ in xs]

    def read(address: Value) -> Value:
        # Lanes beyond the edge are zero in both factors, so that no NaN comes in through them.
        return load(address, model.element, model.lanes, count)

    def read_row(slot: int) -> None:
        for held, offset in zip(ring, xs, strict=True):
            held[slot % depth].value = read(x.value + offset)
        x.value = opaque(x.value + step.x)

    for slot in range(depth - 1):
        read_row(slot)
    for row in loop(0, rows, depth):
        for turn in range(depth):
            with when(row + turn < rows):
                read_row(turn + depth - 1)
                factor = read(grad.value)
                if depth < 8:  # a deeper tile has work enough to wait with
                    prefetch(grad.value + _AHEAD_BYTES)
                grad.value = opaque(grad.value + step.grad)
                for u in range(depth):
                    for column, held in zip(sums, ring, strict=True):
                        column[u].value = fma(
                            held[(turn + u) % depth].value, factor, column[u].value
                        )


@traced_routine(Dots)
def dot_tile(dots: Any, size: int, depth: int, width: int) -> None:
    """sums[group, output, tap] += grad[pixel] * x[pixel + tap], each lane on its own."""
    real, lanes, walk = FLOATS[size], target.lanes(size), load_record(dots.walk, Walk)
    interleaved = walk.interleaved > 0
    group_lanes, column_lanes = select(interleaved, lanes, 1), select(interleaved, 1, lanes)

    def moved(start: Any, step: Any, count: Value) -> Any:
        return Steps(start.x + count * step.x, start.grad + count * step.grad)

    def tile(start: Any, first: Value, groups_left: Value, out: Value) -> None:
        xs = [load_record(dots.taps, int, first + v) for v in range(width)]
        sums = [[Cell(constant(0, real, lanes)) for _ in range(depth)] for _ in xs]
        for image in loop(0, dots.images):
            for column in loop(0, dots.columns, column_lanes):
                at = moved(moved(start, walk.images, image), walk.columns, column)
                count = select(interleaved, groups_left, dots.columns - column)
                _walk_down(sums, xs, at, walk.rows, dots.rows, count)
        for total in (cell.value for column in sums for cell in column):
            store(out, total + select(dots.is_first > 0, 0, load(out, real, lanes)))
            out = opaque(out + walk.tap_sums)

    for group in loop(0, dots.groups, group_lanes):
        for output in loop(0, dots.outputs):
            start = moved(dots.start, walk.groups, group)
            start = start._replace(grad=start.grad + output * walk.outputs)
            out = dots.sums + group * walk.group_sums + output * walk.output_sums
            for first in loop(0, dots.tap_count, width):
                checkpoint(dots.watch)
                tile(start, first, dots.groups - group, out + first * depth * walk.tap_sums)


def add_lanes(sums: Value, count: Value, size: int) -> None:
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
