"""What both convolution kernels share: the stages of a sum, its registers and its weights."""

from typing import Any, NamedTuple

from llvmlite import ir

from ..ir.layout import Address
from ..ir.trace import Cell, Operand, Value, constant, minimum, size_of, when
from ..rules import summation
from .block import displaced, resized, split
from .images import Frame
from .pack import Matrix

COMPENSATED_INSTRUCTIONS = 13  # in a step of a compensated chain


class ConvolutionArguments(NamedTuple):
    """The arguments of both kernels."""

    x: Address
    weights: Address  # from `pack`
    out: Address
    frame: Frame
    matrix: Matrix


class TapBox(NamedTuple):
    """A number for each axis of the sum, slowest first."""

    channels: Any
    columns: Any
    rows: Any

    @property
    def count(self) -> Any:
        return self.channels * self.columns * self.rows


class TapStages(NamedTuple):
    """A sum cut into the boxes that pass through shared memory.

    A box is several whole channels, some whole columns of one channel, or part of one column. So
    its taps are consecutive in the order of summation.
    """

    whole: TapBox
    box: TapBox
    is_compensated: bool

    @property
    def steps(self) -> TapBox:
        return TapBox(
            *(-(-total // size) for total, size in zip(self.whole, self.box, strict=True))
        )

    @property
    def partial(self) -> summation.Partial:
        channels, columns, rows = self.whole
        return summation.partial_sum(channels, rows, columns, self.is_compensated)

    @property
    def has_partials(self) -> bool:
        partial = self.partial
        return bool(partial.channels < self.whole.channels or partial.columns < self.whole.columns)

    @property
    def values_per_sum(self) -> int:
        """Registers of the sum's type that each output holds."""
        return 1 + (self.has_partials or self.is_compensated)

    @property
    def instructions_per_tap(self) -> int:
        return COMPENSATED_INSTRUCTIONS if self.is_compensated else 1

    def start(self, stage: Value) -> TapBox:
        digits = split(stage, *self.steps[::-1])[2::-1]
        return TapBox(*(digit * size for digit, size in zip(digits, self.box, strict=True)))

    def extent(self, start: TapBox) -> TapBox:
        """The box's size, less what is past the end. Sizes that never vary are Python's ints."""
        axes = zip(start, self.whole, self.box, strict=True)
        return TapBox(
            *(minimum(total - at, size) if total % size else size for at, total, size in axes)
        )

    def tap(self, at: TapBox) -> Value:
        return (at.channels * self.whole.columns + at.columns) * self.whole.rows + at.rows

    def ends_partial(self, end: TapBox) -> Value:
        """Whether a partial sum ends with the tap just before these indices."""
        whole, partial = self.whole, self.partial
        ends = (end.columns >= whole.columns) & split(end.channels, partial.channels)[0].equals(0)
        if partial.columns < whole.columns:
            ends |= split(end.columns, partial.columns)[0].equals(0)
        return ends & (end.rows >= whole.rows)


class Sums:
    """A thread's outputs in registers: the chain of each one's partial sum, and its total."""

    def __init__(self, pixels: int, outputs: int, real: ir.Type, stages: TapStages) -> None:
        zero, self._stages = constant(0, real), stages
        cells = [(pixel, output) for pixel in range(pixels) for output in range(outputs)]
        self._chains = {cell: summation.Chain(zero, stages.is_compensated) for cell in cells}
        self._totals = {cell: Cell(zero) for cell in cells if stages.has_partials}

    def add(self, pixel: int, output: int, x: Value, weight: Value) -> None:
        self._chains[pixel, output].add(x, weight)

    def reach(self, end: TapBox) -> None:
        """Start new chains if a partial sum ends just before `end`."""
        if self._totals:
            with when(self._stages.ends_partial(end)):
                for cell, total in self._totals.items():
                    total.value += self._chains[cell].value
                    self._chains[cell].restart()

    def result(self, pixel: int, output: int, bias: Value) -> Value:
        total = self._chains[pixel, output].value
        return (self._totals[pixel, output].value + total if self._totals else total) + bias


def weight_address(
    arguments: Any, real: ir.Type, tap: Operand, group: Value, output: Value
) -> Value:
    """Where the packed matrix holds a weight. The tap after the last is the bias."""
    matrix, size, index = arguments.matrix, size_of(real), group.element
    column = group * resized(matrix.group_columns, index) + output
    top = displaced(arguments.weights, column, constant(size))
    return displaced(top, resized(tap, index), matrix.groups * matrix.group_columns * size)


def tiles(total: Value, size: int, index_type: ir.Type) -> Value:
    """How many tiles of `size` cover `total`."""
    return split(resized(total, index_type) + (size - 1), size)[1]
