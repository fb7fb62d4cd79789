"""Traced loads and stores at integer addresses. A `count` touches only that many lanes."""

from collections.abc import Sequence

from llvmlite import ir

from ..trace import (
    BIT,
    I32,
    I64,
    Cell,
    Value,
    branches,
    builder,
    call,
    constant,
    llvm,
    mangle,
    maximum,
    minimum,
    shuffle,
    splat,
    vector_of,
)
from . import target


def _pointer(address: Value, pointee: ir.Type) -> ir.Value:
    return builder().inttoptr(address.ir, pointee.as_pointer())


def _bit_mask(bits: Value, lanes: int) -> ir.Value:
    return builder().bitcast(bits.cast("trunc", ir.IntType(lanes)).ir, ir.VectorType(BIT, lanes))


def _mask(count: Value, lanes: int) -> ir.Value:
    count = minimum(maximum(count, 0), lanes)
    if target.FREE_MASKS:
        return _bit_mask((constant(1) << count) - 1, lanes)
    indices = Value(ir.VectorType(I32, lanes)([I32(lane) for lane in range(lanes)]))
    return (indices < count.cast("trunc", I32)).ir


def load(address: Value, element: ir.Type, lanes: int = 1, count: Value | None = None) -> Value:
    """Lanes from `count` on read as zero."""
    vector = vector_of(element, lanes)
    pointer = _pointer(address, vector)
    if count is None:
        return Value(builder().load(pointer, align=1))
    result = Cell(constant(0, element, lanes))
    for whole in [False] if target.FREE_MASKS else branches(count >= lanes):
        if whole:
            result.value = load(address, element, lanes)
        else:
            result.value = _masked_load(address, _mask(count, lanes), result.value)
    return result.value


def load_lanes(address: Value, bits: Value, others: Value) -> Value:
    """The lanes whose bits are set from memory, the rest from `others`."""
    return _masked_load(address, _bit_mask(bits, others.lanes), others)


def _masked_load(address: Value, mask: ir.Value, others: Value) -> Value:
    vector = others.ir.type
    operands = _pointer(address, vector), I32(1), mask, others.ir
    return Value(call(f"llvm.masked.load.{mangle(vector)}.p0", vector, *operands))


def store(address: Value, value: Value, count: Value | None = None) -> None:
    pointer = _pointer(address, value.ir.type)
    if count is None:
        builder().store(value.ir, pointer, align=1)
        return
    for whole in [False] if target.FREE_MASKS else branches(count >= value.lanes):
        if whole:
            store(address, value)
        else:
            operands = value.ir, pointer, I32(1), _mask(count, value.lanes)
            call(f"llvm.masked.store.{mangle(value.ir.type)}.p0", ir.VoidType(), *operands)


def broadcast(address: Value, element: ir.Type, lanes: int) -> Value:
    return splat(load(address, element), lanes)


def prefetch(address: Value) -> None:
    """Ask for a line in the second-level cache. Any address is safe."""
    pointer = _pointer(address, ir.IntType(8))
    call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def opaque(value: Value) -> Value:
    """Hide a sum from LLVM, which would otherwise hoist its variants out of loops and spill."""
    signature = ir.FunctionType(I64, [I64])
    return Value(builder().asm(signature, "", "=r,0", [value.ir], side_effect=False))


def _bits_of(conditions: ir.Value) -> Value:
    return Value(builder().bitcast(conditions, ir.IntType(conditions.type.count)))


def any_lane(bits: Value) -> Value:
    """Whether a vector of integers or conditions has a lane that is not zero."""
    return _bits_of(bits.differs(0).ir).differs(0)


def count_lanes(conditions: Value, count: Value | None = None) -> Value:
    """How many of a vector's conditions hold, among its first `count`."""
    if count is not None:
        conditions &= Value(_mask(count, conditions.lanes))
    return llvm("ctpop", _bits_of(conditions.ir).cast("zext", I64))


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors by swapping ever larger blocks across its diagonal."""
    rows, lanes = list(rows), len(rows)
    for block in (1 << level for level in range(lanes.bit_length() - 1)):
        low = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
        high = [lane + block for lane in low]
        for i in range(lanes):
            if not i & block:
                pair = rows[i], rows[i + block]
                rows[i], rows[i + block] = shuffle(*pair, low), shuffle(*pair, high)
    return rows
