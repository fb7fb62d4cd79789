"""Keep records in memory, read them in traced code, and pass them to routines."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import NativeValue, models, register_model, unbox

from ...ir.layout import flatten, members_of, size_of
from ...ir.trace import I64, Operand, Value, builder, integer
from .memory import load, store


def numba_type(layout: Any) -> Any:
    members = [numba_type(member) for member in members_of(layout)]
    return types.BaseTuple.from_types(members, layout) if members else types.int64


def unpack(wrap: Callable[..., Any], builder: ir.IRBuilder, value: ir.Value, layout: Any) -> Any:
    """An LLVM record as a `layout` whose integers went through `wrap`."""
    fields = [
        unpack(wrap, builder, builder.extract_value(value, i), member)
        for i, member in enumerate(members_of(layout))
    ]
    return layout(*fields) if fields else wrap(value)


class Tables:
    """Owns the arrays that a job's addresses point into."""

    def __init__(self) -> None:
        self._arrays: list[Any] = []

    def add(self, table: Any) -> int:
        """Keep a record, a list of records or an integer array, and return its address."""
        values = table if isinstance(table, np.ndarray) else list(flatten(table))
        self._arrays.append(np.ascontiguousarray(values, np.int64))
        return int(self._arrays[-1].ctypes.data)

    def keep(self, other: "Tables") -> None:
        """For a job that points into another's tables."""
        self._arrays.append(other)


def load_record(address: Value, layout: Any, index: Operand = 0) -> Any:
    """In traced code, one of an array of `layout`, which may be plain `int`."""
    if isinstance(index, Value) or index:
        address += index * size_of(layout)
    fields = []
    for member in members_of(layout):
        fields.append(load_record(address, member))
        address += size_of(member)
    return layout(*fields) if fields else load(address, I64)


def store_record(address: Value, record: Any, index: Operand = 0) -> None:
    """In traced code, store one of an array of records or integers."""
    words = [word(field) for field in flatten([record])]
    for offset, value in enumerate(words):
        store(address + (index * len(words) + offset) * 8, value)


def call_routine(address: Operand, arguments: Any) -> None:
    """In traced code, call the routine at `address`."""
    values = _pack(arguments, type(arguments))
    function = ir.FunctionType(ir.IntType(8).as_pointer(), [values.type])
    builder().call(builder().inttoptr(integer(address).ir, function.as_pointer()), [values])


def word(field: Operand) -> Value:
    """A number or a condition as a 64-bit integer."""
    value = integer(field)
    return value if value.element == I64 else value.cast("zext", I64)


def _pack(record: Any, layout: Any) -> ir.Value:
    """The LLVM value that Numba uses for a record."""
    members = members_of(layout)
    if not members:
        return word(record).ir
    fields = [_pack(field, member) for field, member in zip(record, members, strict=True)]
    pack = cgutils.pack_array if len(set(members)) == 1 else cgutils.make_anonymous_struct
    return pack(builder(), fields)


class _ArrayTuple(types.Integer):
    """An argument that is a tuple of NumPy arrays in Python, and its address in jitted code."""


array_tuple = _ArrayTuple("array_tuple", 64, True)
register_model(_ArrayTuple)(models.IntegerModel)


@unbox(_ArrayTuple)
def _unbox_array_tuple(_: Any, arrays: ir.Value, c: Any) -> Any:
    return NativeValue(c.builder.ptrtoint(arrays, I64))


def array_address(arrays: Value, index: Value) -> Value:
    """In traced code, PyArray_DATA of PyTuple_GET_ITEM. Neither needs the GIL."""
    array = load_record(arrays + tuple.__basicsize__, int, index)
    return load_record(array + object.__basicsize__, int)  # the first field, in every NumPy ABI
