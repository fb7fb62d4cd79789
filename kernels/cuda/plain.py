"""Trace a plain Python function of integers, so that a rule of the host serves the GPU too."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from ..ir.trace import I64, Cell, Operand, Value, builder, constant, integer, select


def traced(function: Callable[..., int], *arguments: Operand) -> Value:
    """Call a function without loops, such as `padding.source_index`, in 64-bit integers.

    The function runs once for each way through its branches. Arguments that are numbers stay so.
    """
    emit, result = builder(), Cell(constant(0))
    ways: list[tuple[ir.Block, list[bool]]] = [(emit.block, [])]
    after = emit.append_basic_block("after")
    while ways:
        block, answers = ways.pop()
        emit.position_at_end(block)
        way = _Way(answers, ways)
        given = (
            _Integer(a.cast("sext", I64), way) if isinstance(a, Value) else a for a in arguments
        )
        result.value = _value(function(*given))
        emit.branch(after)
    emit.position_at_end(after)
    return result.value


class _Way:
    """One run. It repeats the `answers` that led to its block, and then takes each condition."""

    def __init__(self, answers: list[bool], others: list[tuple[ir.Block, list[bool]]]) -> None:
        self._answers, self._others, self._asked = answers, others, 0

    def holds(self, condition: Value) -> bool:
        if self._asked == len(self._answers):
            then, otherwise = map(builder().append_basic_block, ("then", "otherwise"))
            builder().cbranch(condition.ir, then, otherwise)
            builder().position_at_end(then)
            self._others.append((otherwise, [*self._answers, False]))
            self._answers.append(True)
        self._asked += 1
        return self._answers[self._asked - 1]


def _operator(operate: Callable[[Value, Value], Value]) -> Callable[..., Any]:
    return lambda self, other: _Integer(operate(self.value, _value(other)), self.way)


def _modulo(dividend: Value, divisor: Value) -> Value:
    """Python's, for a positive divisor."""
    remainder = dividend % divisor
    return select(remainder < 0, remainder + divisor, remainder)


class _Integer:
    """A `Value` that may stand in an `if`."""

    def __init__(self, value: Value, way: _Way) -> None:
        self.value, self.way = value, way

    def __bool__(self) -> bool:
        return self.way.holds(self.value.differs(0))

    __add__ = __radd__ = _operator(Value.__add__)
    __mul__ = __rmul__ = _operator(Value.__mul__)
    __sub__, __rsub__ = _operator(Value.__sub__), _operator(Value.__rsub__)
    __mod__ = _operator(_modulo)
    __lt__, __le__ = _operator(Value.__lt__), _operator(Value.__le__)
    __gt__, __ge__ = _operator(Value.__gt__), _operator(Value.__ge__)
    __eq__, __ne__ = _operator(Value.equals), _operator(Value.differs)


def _value(number: Any) -> Value:
    return number.value if isinstance(number, _Integer) else integer(number)
