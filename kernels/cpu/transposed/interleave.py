"""Make each row of a result by taking values in turn from several rows of a buffer."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ...ir.layout import Address
from ...ir.trace import Value, loop, minimum, shuffle, when
from ...rules.axes import Axes, offset
from ...rules.formats import NATIVE, stored_type
from ..engine import target
from ..engine.blocks import Grid, locate
from ..engine.launch import task_routine
from ..engine.memory import load, opaque, store, transpose
from ..engine.records import load_record

MOST_ZIPPED = 4  # more streams are transposed, a square of lanes at a time


class Interleave(NamedTuple):
    grid: Grid  # of images, planes as groups, and rows of the result
    starts: Address  # of each stream's offset: by plane, phase of the row, and turn
    streams: int  # in a row
    row_phases: int
    buffer: Axes  # strides
    out: Axes
    length: int  # values in a row of the result


def zipped(vectors: Sequence[Value]) -> list[Value]:
    """The first lane of each vector, then the second of each, and so on."""
    count, lanes = len(vectors), vectors[0].lanes
    result = []
    for first in range(0, count * lanes, lanes):
        places = [divmod(first + lane, count) for lane in range(lanes)]
        mixed = shuffle(vectors[0], vectors[0], [cell for cell, _ in places])
        for turn in range(1, count):
            picks = [lanes + cell if t == turn else lane for lane, (cell, t) in enumerate(places)]
            mixed = shuffle(mixed, vectors[turn], picks)
        result.append(mixed)
    return result


@task_routine("buffer", "out")
def interleave(task: Any, size: int, count: int) -> None:
    """`count` is the number of streams, or 0 for any. Loads may run a vector past a row's end."""
    job, lanes = load_record(task.details, Interleave), target.lanes(max(size, 4))
    element, (at, block) = stored_type(f"{NATIVE}u{size}"), locate(job.grid, task.number)

    def zip_row(source: Value, starts: Value, out: Value) -> None:
        streams = [source + load_record(starts, int, turn) for turn in range(count)]
        for cell in loop(0, (job.length + count - 1) // count, lanes):
            vectors = [load(stream + cell * size, element, lanes) for stream in streams]
            for part, vector in enumerate(zipped(vectors)):
                first = cell * count + part * lanes
                store(out + first * size, vector, job.length - first)

    def transpose_row(source: Value, starts: Value, out: Value) -> None:
        for cell in loop(0, (job.length + job.streams - 1) // job.streams, lanes):
            for turn in loop(0, job.streams, lanes):
                turns = (minimum(turn + i, job.streams - 1) for i in range(lanes))
                here = source + cell * size
                square = [load(here + load_record(starts, int, t), element, lanes) for t in turns]
                first = cell * job.streams + turn
                with ExitStack() as nested:
                    for vector in transpose(square):
                        nested.enter_context(when(first < job.length))
                        left = minimum(job.streams - turn, job.length - first)
                        store(out + first * size, vector, left)
                        first = opaque(first + job.streams)

    for image in loop(at.images, at.images + block.images):
        for plane in loop(at.groups, at.groups + block.groups):
            for row in loop(at.rows, at.rows + block.rows):
                source = task.buffer + offset((image, 0, row // job.row_phases, 0), job.buffer)
                phase = plane * job.row_phases + row % job.row_phases
                (zip_row if count else transpose_row)(
                    source,
                    job.starts + 8 * phase * job.streams,
                    task.out + offset((image, plane, row, 0), job.out),
                )
