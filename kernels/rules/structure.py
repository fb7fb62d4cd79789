"""The structures that a kernel on one input channel can have, and how each is then summed.

Only the kernel's own values decide, so neither the device nor the other channels change a bit.
docs/exactness.md states the sums. Each is made of chains of fused multiply-adds that start from
zero, and ends with `fma(sum, scale, bias)`.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ..ir.trace import (
    I64,
    Cell,
    Operand,
    Value,
    constant,
    fma,
    llvm,
    loop,
    loop_while,
    maximum,
    minimum,
    select,
    size_of,
    when,
)
from .summation import SMALL_AREA

PLAIN, SEPARABLE, BOX, SYMMETRIC = range(4)
LEAST_AREA = 25  # a smaller kernel is as quick as memory in any order
LEAST_SYMMETRIC_AREA = 81
TOLERANCE = 8  # a product of factors may miss its weight by so many epsilons of that weight
BOX_RADIX, BOX_CHAIN = 4, 8

# A kernel's description is these floats, then its factor down and its factor across.
KIND, SCALE, CELL, MIRRORED_CELL, MIRRORED_COLUMN, FACTORS = range(6)

Read = Callable[[Value, Value], Value]


def box_pieces(cells: int) -> list[tuple[int, int]]:
    """The first cell and the level of each term of a box's sum along one axis, in order.

    A term of level n is the sum of BOX_RADIX neighbouring terms of level n - 1. Neighbouring
    outputs share them, so the cost grows as the logarithm of the box's side.
    """
    pieces: list[tuple[int, int]] = []
    level, count = 0, cells
    while True:
        grouped = count - count % BOX_RADIX if count > BOX_CHAIN else 0
        pieces[:0] = [(index * BOX_RADIX**level, level) for index in range(grouped, count)]
        if not grouped:
            return pieces
        level, count = level + 1, count // BOX_RADIX


def box_levels(cells: int) -> int:
    return box_pieces(cells)[0][1]


def box_sum(
    zero: Value, cells: Value, levels: int, term: Callable[[Value], Value], weight: Operand = 1
) -> Value:
    """In traced code, one output's `box_pieces`, where a cell is `term(index) * weight`."""

    def add(total: Cell, level: int, first: Value, stop: Value) -> None:
        for index in loop(first, stop):
            if level:
                add(piece := Cell(zero), level - 1, index * BOX_RADIX, (index + 1) * BOX_RADIX)
            total.value = (
                total.value + piece.value if level else fma(term(index), weight, total.value)
            )

    total = Cell(zero)
    for level in range(levels, -1, -1):
        count = cells // BOX_RADIX**level
        add(total, level, count - count % BOX_RADIX if level < levels else count.like(0), count)
    return total.value


class _Kernel:
    """One kernel's values, and what a first pass over them finds."""

    def __init__(self, read: Read, rows: Value, columns: Value) -> None:
        self.read, self.rows, self.columns = read, rows, columns
        self.first = read(constant(0), constant(0))
        self.limits = np.finfo(f"f{size_of(self.first.element)}")
        self.end_of_integers = 2.0 / float(self.limits.eps)
        pivot, row, column, nonzeros = map(Cell, (self.first, *[constant(0)] * 3))
        for u, v, w in self.cells():
            is_larger = abs(w) > abs(pivot.value)
            for cell, value in (pivot, w), (row, u), (column, v):
                cell.value = select(is_larger, value, cell.value)
            nonzeros.value += select(w.equals(0), 0, 1)
        self.pivot, self.row, self.column = pivot.value, row.value, column.value
        self.nonzeros = nonzeros.value
        self.is_whole = self.every(lambda _, __, w: _is_integer(w))
        self.is_whole &= abs(self.pivot) < self.end_of_integers

    def cells(self) -> Iterator[tuple[Value, Value, Value]]:
        for u in loop(0, self.rows):
            for v in loop(0, self.columns):
                yield u, v, self.read(u, v)

    def every(self, holds: Callable[[Value, Value, Value], Value]) -> Value:
        result = Cell(constant(0).equals(0))
        for cell in self.cells():
            result.value &= holds(*cell)
        return result.value


def _is_integer(value: Value) -> Value:
    return llvm("rint", value).equals(value)


def _power_of_two(value: Value) -> Value:
    """The largest one that a normal number's magnitude reaches."""
    return (value.bits() & value.like(math.inf).bits()).as_float()


def _column_divisor(k: _Kernel) -> Value:
    """What to divide the pivot's column by, which is exact, to get the factor down.

    Without the column's common divisor, the factor across would be a fraction that no float holds.
    """
    unit = _power_of_two(k.pivot) * float(k.limits.eps)
    divisor, total = Cell(constant(0)), Cell(unit.like(0))
    for u in loop(0, k.rows):
        units = abs(k.read(u, k.column) / unit)
        total.value += units
        rest = Cell(select(_is_integer(units), units, 1).cast("fptosi", I64))
        for _ in loop_while(lambda: rest.value > 0):  # noqa: B023
            divisor.value, rest.value = rest.value, divisor.value % rest.value
    common = divisor.value.cast("sitofp", unit.element)
    # Fractions are scaled to sum to under one, so that no column's sum can overflow.
    return unit * common * select(k.is_whole, 1, _power_of_two(total.value / common) * 2)


def _write_factors(k: _Kernel, write: Callable[[Operand, Value], None]) -> Value:
    """Write the two factors, and return whether their products give back every weight."""
    divisor, (epsilon, least) = _column_divisor(k), (k.limits.eps, k.limits.smallest_subnormal)

    def down(u: Value) -> Value:
        return k.read(u, k.column) / divisor

    def across(v: Value) -> Value:
        return k.read(k.row, v) / (k.pivot / divisor)

    def is_product(u: Value, v: Value, w: Value) -> Value:
        room = maximum(abs(w) * float(epsilon), float(least)) * TOLERANCE
        return abs(down(u) * across(v) - w) <= select(k.is_whole | w.equals(0), 0, room)

    for u in loop(0, k.rows):
        write(FACTORS + u, down(u))
    for v in loop(0, k.columns):
        write(FACTORS + k.rows + v, across(v))
    return k.every(is_product)


def _mirror_signs(k: _Kernel) -> tuple[Value, Value]:
    """Down and across: 1 if the kernel is even, -1 if it is odd, and otherwise 0."""

    def sign(mirrored: Read) -> Value:
        own, other = k.pivot, mirrored(k.row, k.column)
        found = select(own.equals(other), own.like(1), -1)
        return select(k.every(lambda u, v, w: (mirrored(u, v) * found).equals(w)), found, 0)

    return (
        sign(lambda u, v: k.read(k.rows - 1 - u, v)),
        sign(lambda u, v: k.read(u, k.columns - 1 - v)),
    )


def _is_promising(read: Read, rows: Value, columns: Value) -> Value:
    """A look at the corners, which ends the search for a learned kernel."""
    zero, u, v = constant(0), minimum(rows - 1, 1), minimum(columns - 1, 1)
    straight, crossed = read(zero, zero) * read(u, v), read(zero, v) * read(u, zero)
    is_mirrored = abs(read(zero, zero)).equals(abs(read(zero, columns - 1)))
    return is_mirrored | ~(abs(straight - crossed) > abs(straight) * 2.0**-16 + 1e-36)


def describe(
    read: Read, rows: Value, columns: Value, write: Callable[[Operand, Value], None]
) -> None:
    """In traced code, `write(index, value)` the description of the kernel `read(row, column)`."""
    one = read(constant(0), constant(0)).like(1)
    write(KIND, one.like(PLAIN))
    write(SCALE, one)
    with when(_is_promising(read, rows, columns)):
        k, area = _Kernel(read, rows, columns), rows * columns
        is_usable = k.every(lambda _, __, w: abs(w) < math.inf)
        is_usable &= abs(k.pivot) >= float(k.limits.smallest_normal / k.limits.eps)

        def found(kind: int, cell: Value) -> None:
            write(KIND, one.like(kind))
            write(CELL, cell)

        # Cells are scaled by a power of two before they are added, so that they cannot overflow
        # where their products with the weights would not.
        with when(is_usable):
            is_full = (area >= LEAST_SYMMETRIC_AREA) & (area <= SMALL_AREA)
            is_full &= (2 * k.nonzeros > area) & (minimum(rows, columns) > 2)
            is_box = k.every(lambda _, __, w: w.equals(k.first))
            is_separable = _write_factors(k, write) & (k.nonzeros >= rows + columns)
            with when(is_box):
                found(BOX, cell := minimum(_power_of_two(k.first), 1))
                write(SCALE, k.first / cell)
            with when(~is_box & is_separable):
                found(SEPARABLE, one)
            with when(~is_box & ~is_separable & is_full):
                down, across = _mirror_signs(k)
                with when((down * across).differs(0)):
                    found(SYMMETRIC, cell := select(k.is_whole, one, 0.5))
                    write(SCALE, one / cell)
                    write(MIRRORED_CELL, cell * down)
                    write(MIRRORED_COLUMN, across)
