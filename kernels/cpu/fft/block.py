"""A block as the FFT sees it: its staged rows laid end to end, as one long sequence.

With the kernel laid out at the same pitch, the correlation of the two sequences holds each output
at the cell where its window starts. The cells between the outputs' rows hold nothing of use.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from ...ir.layout import Address
from ...ir.trace import FLOATS, Cell, Value, constant, loop, select, when
from ...rules.local import Filter, ordered_sums
from ..engine import target
from ..engine.memory import any_lane, count_lanes, load, opaque, store
from ..engine.records import load_record, store_record

BYTE = ir.IntType(8)
PENDING = -1  # the bits of an output that is still to be made


class Geometry(NamedTuple):
    """In cells. A kernel of one column is laid out as a row, and its block is turned to match."""

    filter: Filter
    rows: int  # staged
    pitch: int
    cells: int  # in the tile, for each channel
    end: int  # past the last output
    row_step: int  # between outputs
    column_step: int
    wanted: Address  # a byte for each cell, which is set at the outputs


class Arrays(NamedTuple):
    geometry: Address
    x: Address
    weights: Address  # [channel][row][column], then the bias
    # An output's estimate is head + tail, and its result takes the place of the tail.
    head: Address
    tail: Address
    magnitudes: Address  # of each output's terms, added up
    flags: Address  # a byte for each cell; see windows.py
    pending: Address  # a `Pending`, and then the first cell of each vector that holds some
    watch: Address


class Pending(NamedTuple):
    outputs: int
    vectors: int


class Block:
    """Traced access to a block's `Arrays`."""

    def __init__(self, arrays: Any, size: int) -> None:
        self.arrays, self.geometry = arrays, load_record(arrays.geometry, Geometry)
        self.size, self.real, self.lanes = size, FLOATS[size], target.lanes(size)
        self.filter = shape = self.geometry.filter
        self.taps = shape.channels * shape.rows * shape.columns
        self.zero = constant(0, self.real, self.lanes)

    @property
    def bias(self) -> Value:
        return load(self.arrays.weights + self.taps * self.size, self.real)

    def x(self, channel: Any, cell: Value) -> Value:
        return self.arrays.x + (channel * self.geometry.cells + cell) * self.size

    def weight(self, channel: Value, row: Value, column: Any) -> Value:
        tap = (channel * self.filter.rows + row) * self.filter.columns + column
        return self.arrays.weights + tap * self.size

    def vector(self, address: Value, count: Value | None = None) -> Value:
        return load(address, self.real, self.lanes, count)

    def result(self, cell: Value) -> Value:
        return self.arrays.tail + cell * self.size

    def bytes(self, array: Value, cell: Value) -> Value:
        return load(array + cell, BYTE, self.lanes)

    def listed(self, index: Any) -> Value:
        """The address of an entry in the list of pending vectors."""
        return self.arrays.pending + 8 * (len(Pending._fields) + index)

    def is_pending(self, cell: Value, lanes: int = 1) -> Value:
        return load(self.result(cell), self.real, lanes).bits().equals(PENDING)

    def _relist(self, vectors: Iterator[tuple[Value, Value]]) -> None:
        """List those of some vectors, each a cell and its lanes' conditions, that are pending."""
        outputs, count = Cell(constant(0)), Cell(constant(0))
        for cell, is_pending in vectors:
            with when(any_lane(is_pending)):
                store_record(self.listed(count.value), cell)
                count.value += 1
                outputs.value += count_lanes(is_pending)
        store_record(self.arrays.pending, Pending(outputs.value, count.value))

    def rewrite(self, judge: Callable[[Value], tuple[Value, Value]]) -> None:
        """Store the results that `judge(cell)` gives, and list those that it is not sure of."""

        def judged() -> Iterator[tuple[Value, Value]]:
            for cell in loop(0, self.geometry.end, self.lanes):
                results, is_sure = judge(cell)
                is_pending = ~is_sure & self.bytes(self.geometry.wanted, cell).differs(0)
                # Cells of no use are cleared, lest they look pending.
                marks = is_pending.cast("sext", results.bits().element)
                store(self.result(cell), select(is_sure, results.bits(), marks))
                yield cell, is_pending

        self._relist(judged())

    def revisit(self, settle: Callable[[Value], None], most_lanes: int | None = None) -> None:
        """Let `settle(cell)` store the result of each pending output that it can.

        A vector with more than `most_lanes` of them is passed over.
        """

        def visited() -> Iterator[tuple[Value, Value]]:
            for index in loop(0, load_record(self.arrays.pending, Pending).vectors):
                first = load_record(self.listed(index), int)
                is_visited = count_lanes(self.is_pending(first, self.lanes)) <= (
                    most_lanes or self.lanes
                )
                for cell in loop(first, first + select(is_visited, self.lanes, 0)):
                    with when(self.is_pending(cell)):
                        settle(cell)
                yield first, self.is_pending(first, self.lanes)

        self._relist(visited())

    def ordered_sums(self, cells: list[Value], lanes: int) -> list[Value]:
        """The defined results of the outputs from each of some cells on."""
        windows, zero = [opaque(self.x(0, cell)) for cell in cells], constant(0, self.real, lanes)

        def factors(channel: Value, row: Value, column: Value) -> list[tuple[Value, Value]]:
            offset = self.x(channel, row * self.geometry.pitch + column) - self.arrays.x
            weight = zero.like(load(self.weight(channel, row, column), self.real))
            return [(load(window + offset, self.real, lanes), weight) for window in windows]

        return [total + self.bias for total in ordered_sums(self.filter, zero, len(cells), factors)]


def clear(address: Value, stop: Value) -> None:
    """Write zeros up to `stop`, in whole words of four bytes."""
    lanes = target.lanes(4)
    for at in loop(address, stop, 4 * lanes):
        store(at, constant(0, FLOATS[4], lanes), (stop - at) >> 2)
