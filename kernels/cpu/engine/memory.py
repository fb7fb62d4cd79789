"""Traced loads and stores at integer addresses. A `count` touches only that many lanes."""

from collections.abc import Sequence

from llvmlite import ir

from ...ir.trace import (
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
    size_of,
    splat,
    vector_of,
)
from . import target


def _pointer(address: Value, pointee: ir.Type) -> ir.Value:
    return builder().inttoptr(address.ir, pointee.as_pointer())


def _bit_mask(bits: Value, lanes: int) -> ir.Value:
    return builder().bitcast(bits.cast("trunc", ir.IntType(lanes)).ir, ir.VectorType(BIT, lanes))


def first_lanes(count: Value, lanes: int) -> ir.Value:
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
            result.value = _masked_load(address, first_lanes(count, lanes), result.value)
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
            operands = value.ir, pointer, I32(1), first_lanes(count, value.lanes)
            call(f"llvm.masked.store.{mangle(value.ir.type)}.p0", ir.VoidType(), *operands)


def take_ticket(address: Value) -> Value:
    """Add one to a counter that threads share, and return what it held."""
    return Value(builder().atomic_rmw("add", _pointer(address, I64), I64(1), "monotonic"))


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
        conditions &= Value(first_lanes(count, conditions.lanes))
    return llvm("ctpop", _bits_of(conditions.ir).cast("zext", I64))


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors: within 16-byte chunks, then the chunks.

    Chips have one cheap instruction for each of these shuffles.
    """
    lanes = len(rows)
    side = min(lanes, 16 // size_of(rows[0].element))
    chunks = [range(start, start + side) for start in range(0, 2 * lanes, side)]
    halves = slice(side // 2), slice(side // 2, side)
    zips = [
        [i + b for c in chunks[: lanes // side] for i in c[h] for b in (0, lanes)] for h in halves
    ]
    unzips = [[i for chunk in chunks[parity::2] for i in chunk] for parity in (0, 1)]

    def within(v: Sequence[Value]) -> Sequence[Value]:
        for _ in range(side.bit_length() - 1):
            v = [shuffle(v[j], v[j + side // 2], z) for j in range(side // 2) for z in zips]
        return v

    def between(v: Sequence[Value]) -> Sequence[Value]:
        for _ in range(len(v).bit_length() - 1):
            v = [shuffle(v[j], v[j + 1], u) for u in unzips for j in range(0, len(v), 2)]
        return v

    groups = [within(rows[start : start + side]) for start in range(0, lanes, side)]
    columns = [between(same_row) for same_row in zip(*groups, strict=True)]
    return [columns[i % side][i // side] for i in range(lanes)]
