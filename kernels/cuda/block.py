"""What a kernel's body may use beside `trace`: its thread, the barrier, shared and global memory.

A body is traced once and runs in every thread of a one-dimensional block:

    class Scale(NamedTuple):      # 64-bit integers, possibly nested; addresses come first
        x: int
        count: int

    @traced_kernel(Scale)
    def scale(arguments: Any, block: Value, size: int) -> None:
        i = block * 128 + widen(thread_index())
        with when(i < arguments.count):
            address = arguments.x + i * size
            store(address, load(address, FLOATS[size]) * 2)

    scale(4, threads=128)         # a `Kernel`, for `fastequi.cuda.work.StreamWork.launch`

Arithmetic rounds as written, as on the CPU: nothing is fused but `fma`.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from llvmlite import ir

from ..ir.layout import rebuild, size_of
from ..ir.trace import I32, I64, Operand, Value, builder, constant, loop, tracing, vector_of
from ..ir.trace import size_of as element_size

WARP = 32
VECTOR_BYTES = 16  # the widest load
SHARED_BYTES = 48 << 10  # what every GPU gives a block


class Machine(Protocol):
    """The `IRBuilder` that a kernel is traced into: `ptx.PtxBuilder`, or the tests' emulator."""

    def thread_index(self) -> ir.Value: ...
    def barrier(self) -> None: ...
    def shared_array(self, element: ir.Type, count: int) -> ir.Value: ...
    def global_pointer(self, address: ir.Value, pointee: ir.Type) -> ir.Value: ...
    def multiply_add_wide(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value: ...


_machine: Callable[[], Machine] = builder


class Kernel(NamedTuple):
    """One variant of a body. It holds no machine code."""

    body: Callable[..., None]
    arguments: type
    variant: tuple[Hashable, ...]
    threads: int
    resident: int  # blocks that should fit a multiprocessor together, which caps the registers

    @property
    def words(self) -> int:
        return size_of(self.arguments) // 8

    def emit(self, machine: Any, words: Sequence[ir.Value], block: ir.Value) -> None:
        with tracing(machine):
            self.body(rebuild(map(Value, words), self.arguments), Value(block), *self.variant)


def traced_kernel(arguments: type) -> Callable[[Callable[..., None]], Callable[..., Kernel]]:
    """Decorate a traced function of an `arguments` tuple, its block's number and constants.

    Calling the result with the constants and `threads=` gives a `Kernel`.
    """

    def decorate(body: Callable[..., None]) -> Callable[..., Kernel]:
        def kernel(*variant: Hashable, threads: int, resident: int = 1) -> Kernel:
            return Kernel(body, arguments, variant, threads, resident)

        return kernel

    return decorate


def thread_index() -> Value:
    """A 32-bit integer."""
    return Value(_machine().thread_index())


def barrier() -> None:
    """Wait for the whole block. Every thread must reach the same call."""
    _machine().barrier()


def resized(value: Operand, element: ir.Type) -> Value:
    """An integer with another width."""
    if not isinstance(value, Value):
        return constant(value, element)
    return value.cast("sext" if element.width > value.element.width else "trunc", element)


def widen(value: Operand) -> Value:
    return resized(value, I64)


def narrow(value: Operand) -> Value:
    """32 bits, in which a GPU adds twice as fast and divides several times faster."""
    return resized(value, I32)


def displaced(address: Value, index: Value, stride: Value) -> Value:
    """`address + index * stride`: one instruction if `index` has 32 bits, as `stride` then must."""
    if index.element == I64:
        return address + index * widen(stride)
    return Value(_machine().multiply_add_wide(index.ir, narrow(stride).ir, address.ir))


def split(index: Value, *sizes: Operand) -> list[Value]:
    """The digits of an index that is not negative, fastest first, and then what is left."""
    digits = []
    for size in sizes:
        divisor = resized(size, index.element)
        rest = Value(builder().udiv(index.ir, divisor.ir))
        digits.append(index - rest * divisor)
        index = rest
    return [*digits, index]


def repeat(count: Operand, step: int = 1) -> Iterator[Value]:
    """A 32-bit `loop` from zero, or no loop if it is known to run once."""
    if not isinstance(count, Value) and 0 < count <= step:
        yield narrow(0)
    else:
        yield from loop(narrow(0), narrow(count), step)


def from_bits(word: Value, element: ir.Type) -> Value:
    """The number whose bits an argument holds."""
    return resized(word, ir.IntType(8 * element_size(element))).cast("bitcast", element)


def _load(pointer: ir.Value, element: ir.Type, lanes: int) -> Value:
    return Value(builder().load(pointer, align=element_size(element) * lanes))


def _store(pointer: ir.Value, value: Value) -> None:
    builder().store(value.ir, pointer, align=element_size(value.element) * value.lanes)


def load(address: Value, element: ir.Type, lanes: int = 1) -> Value:
    """From global memory, at an address that is a multiple of the size loaded."""
    return _load(_machine().global_pointer(address.ir, vector_of(element, lanes)), element, lanes)


def store(address: Value, value: Value) -> None:
    _store(_machine().global_pointer(address.ir, value.ir.type), value)


class Shared:
    """An array in the block's shared memory. A vector's index is a multiple of its lanes."""

    def __init__(self, element: ir.Type, count: int) -> None:
        self._element, self._array = element, _machine().shared_array(element, count)

    def _pointer(self, index: Operand, lanes: int) -> ir.Value:
        cell = builder().gep(self._array, [I32(0), narrow(index).ir], inbounds=True)
        return builder().bitcast(
            cell, vector_of(self._element, lanes).as_pointer(cell.type.addrspace)
        )

    def load(self, index: Operand, lanes: int = 1) -> Value:
        return _load(self._pointer(index, lanes), self._element, lanes)

    def store(self, index: Operand, value: Value) -> None:
        _store(self._pointer(index, value.lanes), value)
