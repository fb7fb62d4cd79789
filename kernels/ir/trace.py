"""Write LLVM IR as ordinary Python arithmetic.

A traced function runs once, at compile time, on `Value`s. Python loops and lists unroll into
registers; `loop` and `when` become branches. Every operation rounds once, as written, on scalars
and vectors alike.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba.core import cgutils

BIT, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
F32, F64 = ir.FloatType(), ir.DoubleType()
FLOATS = {4: F32, 8: F64}

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
builder = _builder.get


@contextmanager
def tracing(into: ir.IRBuilder) -> Iterator[None]:
    token = _builder.set(into)
    try:
        yield
    finally:
        _builder.reset(token)


def _arithmetic(integer: str, real: str = "", swap: bool = False) -> Callable[..., Value]:
    def operate(self: Value, other: Operand) -> Value:
        operands = self.ir, self.like(other).ir
        emit = getattr(builder(), real if self.is_float else integer)
        return Value(emit(*(operands[::-1] if swap else operands)))

    return operate


def _comparison(symbol: str) -> Callable[..., Value]:
    def compare(self: Value, other: Operand) -> Value:
        emit = builder().fcmp_ordered if self.is_float else builder().icmp_signed
        return Value(emit(symbol, self.ir, self.like(other).ir))

    return compare


# To a type checker, a Value may then stand in a record's integer fields, as it does when traced.
_StandsForNumbers: Any = object


class Value(_StandsForNumbers):
    """A scalar or vector of floats or signed integers in the function being compiled."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        self.is_vector = isinstance(value.type, ir.VectorType)
        self.lanes: int = value.type.count if self.is_vector else 1
        self.element: ir.Type = value.type.element if self.is_vector else value.type
        self.is_float = not isinstance(self.element, ir.IntType)

    def like(self, other: Operand) -> Value:
        """`other` with this value's type and lanes."""
        if not isinstance(other, Value):
            return constant(other, self.element, self.lanes)
        return other if other.is_vector else splat(other, self.lanes)

    def cast(self, instruction: str, element: ir.Type) -> Value:
        return Value(getattr(builder(), instruction)(self.ir, vector_of(element, self.lanes)))

    def bits(self) -> Value:
        return self.cast("bitcast", ir.IntType(8 * size_of(self.element)))

    def as_float(self) -> Value:
        return self.cast("bitcast", FLOATS[size_of(self.element)])

    def __getitem__(self, lane: int) -> Value:
        return Value(builder().extract_element(self.ir, I32(lane))) if self.is_vector else self

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.ir) if self.is_float else builder().neg(self.ir))

    def __invert__(self) -> Value:
        return Value(builder().not_(self.ir))

    def __abs__(self) -> Value:
        return llvm("fabs", self) if self.is_float else maximum(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known at compile time; use when() or select()")

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __floordiv__ = _arithmetic("", "fdiv"), _arithmetic("sdiv")
    __mod__ = _arithmetic("srem")  # like //, for operands that are not negative
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")


Operand = Value | float


def size_of(element: ir.Type) -> int:
    return element.width // 8 if isinstance(element, ir.IntType) else 4 if element == F32 else 8


def vector_of(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def constant(number: float, element: ir.Type = I64, lanes: int = 1) -> Value:
    scalar = element(number if isinstance(element, ir.IntType) else float(number))
    return Value(scalar if lanes == 1 else vector_of(element, lanes)([scalar] * lanes))


def integer(number: Operand) -> Value:
    return number if isinstance(number, Value) else constant(number)


def shuffle(first: Value, second: Value, lanes: Sequence[int]) -> Value:
    """The given lanes of `first` and `second` laid end to end."""
    mask = ir.VectorType(I32, len(lanes))([I32(lane) for lane in lanes])
    return Value(builder().shuffle_vector(first.ir, second.ir, mask))


def splat(scalar: Value, lanes: int) -> Value:
    if lanes == 1:
        return scalar
    empty = vector_of(scalar.element, lanes)(ir.Undefined)
    seed = Value(builder().insert_element(empty, scalar.ir, I32(0)))
    return shuffle(seed, seed, [0] * lanes)


def mangle(value_type: ir.Type) -> str:
    """A type as it is spelled in the name of an LLVM intrinsic."""
    if isinstance(value_type, ir.VectorType):
        return f"v{value_type.count}{value_type.element.intrinsic_name}"
    return str(value_type.intrinsic_name)


def call(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder().module, signature, name)
    return builder().call(function, operands)


def llvm(name: str, first: Value, *rest: Operand) -> Value:
    """An LLVM intrinsic whose operands and result share one type."""
    operands = [first.ir, *(first.like(other).ir for other in rest)]
    return Value(call(f"llvm.{name}.{mangle(first.ir.type)}", first.ir.type, *operands))


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return llvm("fma", a, b, c)


def shifted_right(value: Value, bits: Operand, is_signed: bool) -> Value:
    return value >> bits if is_signed else Value(builder().lshr(value.ir, value.like(bits).ir))


def total(values: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, values)


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    model = next((v for v in (chosen, otherwise) if isinstance(v, Value)), constant(0))
    return Value(builder().select(condition.ir, model.like(chosen).ir, model.like(otherwise).ir))


def minimum(value: Value, limit: Operand) -> Value:
    """The smaller of the two. A NaN `value` stays NaN."""
    return select(value > limit, limit, value)


def maximum(value: Value, limit: Operand) -> Value:
    """The larger of the two. A NaN `value` stays NaN."""
    return select(value < limit, limit, value)


class Cell:
    """A variable that keeps its value across the branches of `loop` and `when`."""

    def __init__(self, initial: Value) -> None:
        self._slot = cgutils.alloca_once(builder(), initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.ir, self._slot)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """A run-time `range` with a positive step. LLVM neither unrolls nor vectorises it."""
    emit = builder()
    counter = Cell(integer(start))
    body, after = emit.append_basic_block("loop"), emit.append_basic_block("after")
    emit.cbranch((counter.value < stop).ir, body, after)
    emit.position_at_end(body)
    yield counter.value
    counter.value += step
    latch = emit.cbranch((counter.value < stop).ir, body, after)
    latch.set_metadata("llvm.loop", _as_written(emit.module))
    emit.position_at_end(after)


def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    """A run-time `while`, on a condition that reads `Cell`s."""
    emit = builder()
    test, body, after = (emit.append_basic_block(name) for name in ("test", "loop", "after"))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch(condition().ir, body, after)
    emit.position_at_end(body)
    yield
    emit.branch(test).set_metadata("llvm.loop", _as_written(emit.module))
    emit.position_at_end(after)


def _as_written(module: ir.Module) -> ir.MDValue:
    names = "disable_nonforced", "unroll.disable"  # NVVM knows only the second
    hints = [module.add_metadata([f"llvm.loop.{name}"]) for name in names]
    # LLVM wants a loop's metadata to name itself first, which llvmlite has no call for.
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = (node, *hints)
    return node


def when(condition: Value) -> Any:
    """`with when(condition):` runs its body only if the condition holds at run time."""
    return builder().if_then(condition.ir)


def branches(condition: Value) -> Iterator[bool]:
    """Trace a body twice: as it runs if the condition holds (True), and if not (False)."""
    with builder().if_else(condition.ir) as (then, otherwise):
        with then:
            yield True
        with otherwise:
            yield False
