"""The toolkit's kernels that give each thread one real value of the output."""

from typing import Any, NamedTuple

from ..ir.layout import Address
from ..ir.trace import I64, Value, constant, select, size_of, when
from ..rules.formats import convert, stored_type
from ..rules.local import Filter, window_sums
from ..rules.missing import rescaled
from ..rules.reductions import Levels, fold_window
from .block import load, split, thread_index, traced_kernel, widen
from .images import Frame, Images, Style

THREADS = 256


class WindowArguments(NamedTuple):
    x: Address
    out: Address
    table: Address  # of phases, or of weights
    biases: Address
    frame: Frame
    channels: int  # real ones, in the output
    interleaved: int  # whether neighbouring threads take neighbouring channels
    row_stride: int
    column_stride: int
    shape: Filter


def _place(job: Any, block: Value, images: Images) -> tuple[list[Value], Value]:
    """This thread's (image, channel, row, column), and whether the output has it."""
    frame, interleaved = job.frame, job.interleaved > 0
    index = images.index(block) * THREADS + images.index(thread_index())
    inner, outer = select(interleaved, job.channels, 1), select(interleaved, 1, job.channels)
    sizes = inner, frame.columns.outputs, frame.rows.outputs, outer
    fast, column, row, slow, image = split(index, *sizes)
    return [image, fast + slow, row, column], widen(image) < frame.images


def _read(job: Any, images: Images, place: list[Value], down: Value, across: Value) -> Value:
    """A cell of the window of the output at `place`."""
    row = place[2] * images.index(job.row_stride) + images.index(down)
    column = place[3] * images.index(job.column_stride) + images.index(across)
    return images.fetch(place[0], place[1], images.row(row), images.column(column)).value


def _phase(job: Any, image: Value) -> list[Value]:
    return [load(job.table + 16 * widen(image) + 8 * axis, I64) for axis in (0, 1)]


@traced_kernel(WindowArguments)
def pool(job: Any, block: Value, style: Style, levels: Levels) -> None:
    images = Images(job.x, job.out, job.frame, style)
    place, exists = _place(job, block, images)
    rows, columns = images.index(job.shape.rows), images.index(job.shape.columns)
    with when(exists):
        result = fold_window(
            lambda *cell: _read(job, images, place, *cell), rows, columns, style.reads[-1], levels
        )
        if levels:
            result /= (job.shape.rows * job.shape.columns).cast("sitofp", images.real)
        images.finish(*place, result, exists)  # type: ignore[call-arg]


@traced_kernel(WindowArguments)
def move(job: Any, block: Value, style: Style, operation: str) -> None:
    """Translate by the frame's padding, or copy the grid of each image's phase."""
    images = Images(job.x, job.out, job.frame, style)
    place, exists = _place(job, block, images)
    with when(exists):
        if operation == "upsample":
            down, row = split(place[2], job.row_stride)
            across, column = split(place[3], job.column_stride)
            phase = _phase(job, place[0])
            on_grid = widen(down).equals(phase[0]) & widen(across).equals(phase[1])
            value = images.fetch(place[0], place[1], row, column, on_grid).value
        else:
            phase = _phase(job, place[0]) if operation == "downsample" else [constant(0)] * 2
            value = _read(job, images, place, *phase)
        images.finish(*place, value, exists)  # type: ignore[call-arg]


@traced_kernel(WindowArguments)
def quotient(job: Any, block: Value, style: Style) -> None:
    """Finish `nan_policy="omit"`. x has the values' sums, and validity's as further images."""
    images = Images(job.x, job.out, job.frame, style)
    place, exists = _place(job, block, images)
    with when(exists):
        firsts = place[0], place[0] + images.index(job.frame.images)
        values, validity = (images.fetch(first, *place[1:]).value for first in firsts)
        size = size_of(images.real)
        total, bias = (
            load(job.table + (2 * widen(place[1]) + n) * size, images.real) for n in (0, 1)
        )
        images.finish(*place, rescaled(values, validity, total, bias), exists)  # type: ignore[call-arg]


@traced_kernel(WindowArguments)
def locally_connected(job: Any, block: Value, style: Style) -> None:
    images, shape, form = Images(job.x, job.out, job.frame, style), job.shape, style.reads[1]
    place, exists = _place(job, block, images)
    pixel = widen(place[2]) * job.frame.columns.outputs + widen(place[3])
    output, taps = (
        pixel * job.channels + widen(place[1]),
        shape.channels * shape.rows * shape.columns,
    )

    def read(array: Value, index: Value) -> Value:
        return convert(load(array + index * int(form[2:]), stored_type(form)), *style.reads[1:])

    def read_x(channel: Value, *cell: Value) -> Value:
        return _read(job, images, [place[0], images.index(channel), *place[2:]], *cell)

    with when(exists):
        filters = [lambda tap: read(job.table, output * taps + tap)]
        (total,) = window_sums(shape, constant(0, images.real), read_x, filters)
        images.finish(*place, total + read(job.biases, output), exists)  # type: ignore[call-arg]
