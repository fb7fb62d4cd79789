"""A block of a weight's gradient, summed over one split of the pixels, a chunk at a time.

The shapes alone fix the chunks and the splits, and with them the order of summation. How the
weight is cut into blocks, which follows the thread count, changes no bit.
"""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import Value, loop, minimum, select, when
from ...rules.axes import Axes, offset
from ..engine.blocks import Extent, Grid, locate
from ..engine.copy import Copy
from ..engine.interrupts import checkpoint
from ..engine.launch import MEMO_BYTES, task_routine
from ..engine.records import call_routine, load_record, store_record
from ..engine.stage import stage


class Factor(NamedTuple):
    """The input, or the output's gradient."""

    staging: Address  # 0 if it is read where it lies
    staged_at: int
    strides: Axes  # between neighbouring outputs' values
    channels: int  # staged at once


class KernelSize(NamedTuple):
    rows: int
    columns: int


class SplitJob(NamedTuple):
    grid: Grid  # of outputs, splits as images, groups, and inputs as rows
    kernel: KernelSize
    chunks: Grid  # of images, rows and columns
    chunk_count: int
    x: Factor
    grad: Factor
    multiply: Routine  # of `Products`
    tiling: Address  # of that routine's own record
    tiling_at: int  # and where its own scratch starts
    copy: Routine
    zero: Address
    cleared: int  # values at the start of scratch
    sums_at: int
    sums: Axes  # strides, on a weight's axes
    out: Axes  # the same in the result
    first_tap: int  # an offset there, which `flip` moves
    split_bytes: int


class Strided(NamedTuple):
    address: Address
    strides: Axes


class Products(NamedTuple):
    """One chunk's products, to be added to a block's sums."""

    tiling: Address
    scratch: Address
    x: Strided
    grad: Strided
    sums: Strided
    block: Extent
    kernel: KernelSize
    chunk: Extent
    is_first: int  # later chunks add to what the sums hold
    is_last: int
    has_new_shape: int  # unlike the last chunk that this thread had
    watch: Address


def _repeats(memo: Value, *values: Value) -> Value:
    """Whether the memo holds these three values, as it does afterwards."""
    a, b, c = (value.equals(load_record(memo, int, i)) for i, value in enumerate(values))
    store_record(memo, values)
    return a & b & c


@task_routine("x", "grad", "sums")
def sum_split(task: Any, size: int) -> None:
    """`task.sums` has one weight for each split."""
    job, memo = load_record(task.details, SplitJob), task.scratch - MEMO_BYTES
    (at, block), whole = locate(job.grid, task.number), job.grid.whole
    first_input, inputs = at.groups * whole.rows + at.rows, block.groups * block.rows
    first_output, outputs = at.groups * whole.outputs + at.outputs, block.groups * block.outputs
    sums = Strided(task.scratch + job.sums_at, job.sums)
    with when(load_record(memo, int).equals(0)):
        # Tiles that overhang also multiply unwritten bytes. Subnormals there would be slow.
        values, zeros = Axes(1, 1, 1, job.cleared), Strided(job.zero, Axes(0, 0, 0, 0))
        call_routine(job.copy, Copy(values, *zeros, task.scratch, Axes(0, 0, 0, size)))

    def fetch(factor: Any, source: Value, channel: Value, channels: Value, has_fill: Any) -> Any:
        """Of the loop's current chunk."""
        staged, is_staged = task.scratch + factor.staged_at, factor.staging.differs(0)
        for done in loop(0, select(is_staged, channels, 0), factor.channels):
            start = Axes(place.images, channel + done, *place[3:])
            shape = Axes(chunk.images, minimum(factor.channels, channels - done), *chunk[3:])
            to = staged + done * factor.strides.channels
            stage(factor.staging, source, to, start, shape, keep_fill=has_fill)
        in_place = source + offset((place.images, channel, *place[3:]), factor.strides)
        return Strided(select(is_staged, staged, in_place), factor.strides)

    first, end = (job.chunk_count * (at.images + i) // whole.images for i in (0, 1))
    for number in loop(first, end):
        checkpoint(task.watch)
        place, chunk = locate(job.chunks, number)
        # Scratch keeps its table of pixels for a chunk of the same shape, and its padding for one
        # that is also at the same place in the image.
        has_same_shape = _repeats(memo, chunk.images, chunk.rows, chunk.columns)
        has_fill = has_same_shape & _repeats(memo + 3 * 8, inputs, place.rows, place.columns)
        products = Products(
            tiling=job.tiling,
            scratch=task.scratch + job.tiling_at,
            x=fetch(job.x, task.x, first_input, inputs, has_fill),
            grad=fetch(job.grad, task.grad, first_output, outputs, has_fill=1),
            sums=sums,
            block=block,
            kernel=job.kernel,
            chunk=chunk,
            is_first=number.equals(first),
            is_last=number.equals(end - 1),
            has_new_shape=~has_same_shape,
            watch=task.watch,
        )
        call_routine(job.multiply, products)

    weight = task.sums + at.images * job.split_bytes + job.first_tap
    to = weight + offset((first_output, at.rows), job.out[:2])
    call_routine(job.copy, Copy(Axes(outputs, block.rows, *job.kernel), *sums, to, job.out))
