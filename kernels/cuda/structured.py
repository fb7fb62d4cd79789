"""Describe a weight's kernels, and filter the channels that have a structure in its order.

The descriptions follow the packed matrix. No kernel here tells the host anything, so a weight that
lives on the GPU costs no wait.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..ir.layout import Address
from ..ir.trace import Cell, Operand, Value, constant, fma, loop, minimum, select, size_of, when
from ..rules import structure
from ..rules.formats import convert, stored_type
from ..rules.structure import FACTORS
from .block import (
    SHARED_BYTES,
    Shared,
    barrier,
    load,
    split,
    store,
    thread_index,
    traced_kernel,
    widen,
)
from .images import Frame, Images, Style
from .pack import Matrix
from .sums import weight_address

THREADS = 256
_Term = Callable[[Value], Value]


class Weights(NamedTuple):
    weights: Address  # from `pack`
    matrix: Matrix
    descriptions_at: int


class StructuredArguments(NamedTuple):
    x: Address
    weights: Address
    out: Address
    frame: Frame
    matrix: Matrix
    descriptions_at: int
    parts: int  # blocks that share a channel


class _Channel:
    """One output channel's weights and description, in the precision."""

    def __init__(self, job: Any, number: Value, rows: int, columns: int, *forms: str) -> None:
        self._job, self._rows, self._forms = job, rows, forms
        self.real = stored_type(forms[-1])
        self._output, self.group = split(number, job.matrix.outputs)
        self._description = job.weights + job.descriptions_at
        self._description += number * (FACTORS + rows + columns) * size_of(self.real)

    def weight(self, row: Operand, column: Operand) -> Value:
        """The column after the last begins with the bias."""
        packed, tap = stored_type(self._forms[0]), widen(column) * self._rows + widen(row)
        address = weight_address(self._job, packed, tap, self.group, self._output)
        return convert(load(address, packed), *self._forms)

    def __getitem__(self, index: Operand) -> Value:
        return load(self._description + widen(index) * size_of(self.real), self.real)

    def __setitem__(self, index: Operand, value: Value) -> None:
        store(self._description + widen(index) * size_of(self.real), value)


@traced_kernel(Weights)
def describe(job: Any, block: Value, rows: int, columns: int, *forms: str) -> None:
    """`forms` are those of the packed weights and of the precision."""
    number = block * THREADS + widen(thread_index())
    with when(number < job.matrix.groups * job.matrix.outputs):
        channel = _Channel(job, number, rows, columns, *forms)
        structure.describe(channel.weight, constant(rows), constant(columns), channel.__setitem__)


def _chain(start: Value, count: int, term: _Term, weight: Callable[[Value], Operand]) -> Value:
    total = Cell(start)
    for index in loop(0, count):
        total.value = fma(term(index), weight(index), total.value)
    return total.value


def _symmetric(
    zero: Value, rows: int, columns: int, read: structure.Read, channel: _Channel
) -> Value:
    def column_sum(v: Value) -> Value:
        def folded(u: Value) -> Value:
            upper = fma(read(u, v), channel[structure.CELL], zero)
            both = fma(read(constant(rows - 1) - u, v), channel[structure.MIRRORED_CELL], upper)
            return select(u < rows - 1 - u, both, upper)

        left = minimum(v, columns - 1 - v)
        return _chain(zero, (rows + 1) // 2, folded, lambda u: channel.weight(u, left))

    sign = channel[structure.MIRRORED_COLUMN]
    return _chain(zero, columns, column_sum, lambda v: select(v * 2 < columns, 1, sign))


@traced_kernel(StructuredArguments)
def structured(job: Any, block: Value, style: Style, packed_form: str) -> None:
    """A block takes pieces of one channel's rows, and keeps their sums down in shared memory."""
    images, frame, down, across = Images(job.x, job.out, job.frame, style), job.frame, *style[:2]
    part, number = split(block, job.parts)
    channel = _Channel(job, number, down.taps, across.taps, packed_form, style.reads[-1])
    zero, thread, kind = constant(0, channel.real), widen(thread_index()), channel[structure.KIND]
    is_box, span = kind.equals(structure.BOX), across.dilation * (across.taps - 1) + 1
    cells = (THREADS - 1) * across.stride + span
    shares = cells * size_of(channel.real) <= SHARED_BYTES
    lines = Shared(channel.real, cells) if shares else None
    pieces = split(frame.columns.outputs + (THREADS - 1), THREADS)[1]

    def either(count: int, term: _Term, cell_weight: Operand, first_factor: int) -> Value:
        total = Cell(zero)
        with when(is_box):
            total.value = structure.box_sum(
                zero, constant(count), structure.box_levels(count), term, cell_weight
            )
        with when(~is_box):
            total.value = _chain(zero, count, term, lambda index: channel[index + first_factor])
        return total.value

    def filter_piece(image: Value, row: Value, first: Value) -> None:
        def read(u: Value, cell: Value) -> Value:
            source = images.row(images.index(row * down.stride + u * down.dilation))
            column = images.column(images.index(first * across.stride + cell))
            return images.fetch(image, images.index(channel.group), source, column).value

        def line(cell: Value) -> Value:
            return either(down.taps, lambda u: read(u, cell), channel[structure.CELL], FACTORS)

        def cell_of(v: Value) -> Value:
            return thread * across.stride + v * across.dilation

        outputs, total = minimum(frame.columns.outputs - first, THREADS), Cell(zero)
        is_symmetric, exists = kind.equals(structure.SYMMETRIC), thread < outputs
        if lines:
            stop = select(is_symmetric, 0, (outputs - 1) * across.stride + span)
            for cell in loop(thread, stop, THREADS):
                lines.store(cell, line(cell))
            barrier()
        with when(exists & ~is_symmetric):
            summed = lines.load if lines else line
            total.value = either(across.taps, lambda v: summed(cell_of(v)), 1, FACTORS + down.taps)
        with when(exists & is_symmetric):
            taps = down.taps, across.taps
            total.value = _symmetric(zero, *taps, lambda u, v: read(u, cell_of(v)), channel)
        result = fma(total.value, channel[structure.SCALE], channel.weight(0, across.taps))
        place = map(images.index, (number, row, first + thread))
        images.finish(image, *place, result, exists)  # type: ignore[call-arg]
        barrier()

    count = select(kind.equals(structure.PLAIN), 0, frame.images * frame.rows.outputs * pieces)
    for index in loop(part, count, job.parts):
        piece, row, image = split(index, pieces, frame.rows.outputs)
        filter_piece(image, row, piece * THREADS)
