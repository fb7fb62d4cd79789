"""Teach Numba to call a `Plan` that is passed to a jitted function.

Every plan has the same Numba type, so a function compiles once for all of them, and its machine
code holds no address, so it can be cached. Jitted code only decides whether the arrays fit; if not,
the plan's Python call says why.

Numba drops an exception that is raised in a `prange` body on one of its threads, and on the calling
thread turns it into a SystemError. So each call from Python carries a list, `[plan, state]`. The
state is True while the argument's cleanup is still to come. A refusal then replaces it with its
exception, which the cleanup raises as the function returns.
"""

import hashlib
import inspect
import sys
import threading
import traceback
import zlib
from collections.abc import Iterator, Sequence
from mmap import PAGESIZE
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, errors
from numba.core.imputils import impl_ret_borrowed, lower_constant
from numba.extending import (
    NativeValue,
    box,
    lower_builtin,
    models,
    register_model,
    unbox,
)
from numba.np.numpy_support import as_dtype

from ..kernels.cpu.engine import launch
from ..kernels.cpu.engine.memory import load, opaque, store
from ..kernels.cpu.engine.records import Tables, load_record
from ..kernels.ir import storage
from ..kernels.ir.layout import Address
from ..kernels.ir.trace import BIT, I64, Cell, Value, constant, loop, select, tracing, when
from ..problem.arrays import Array
from ..problem.dtypes import DType

_MOST_AXES = 64
_BYTE = ir.IntType(8)
_MISFIT, _MAPPED_TWICE, _NO_MEMORY = range(3)  # why a plan did not run


class _Expected(NamedTuple):
    dtype: int  # see `_code`
    rank: int
    shape: Address  # of the sizes, and then zeros


class _Record(NamedTuple):
    jobs: Address  # of their addresses
    job_count: int
    buffers: Address  # of their addresses, by number; the first two are each call's own
    x: _Expected
    out: _Expected


def _code(dtype: DType) -> int:
    return zlib.crc32(dtype.str.encode())


def record(
    tables: Tables,
    jobs: Sequence[Address],
    kept: Sequence[Array],
    *arrays: tuple[DType, tuple[int, ...]],
) -> int:
    """The address of what jitted code knows of a plan. `arrays` describe `x` and `out`."""
    expected = (
        _Expected(_code(dtype), len(shape), tables.add([*shape, *[0] * _MOST_AXES]))
        for dtype, shape in arrays
    )
    buffers = tables.add([0, 0, *(array.ctypes.data for array in kept)])
    return tables.add(_Record(tables.add(jobs), len(jobs), buffers, *expected))


class PlanType(types.Callable):
    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        names = inspect.signature(lambda x, out: None)
        try:
            given = names.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise errors.TypingError(f"a plan is called as plan(x, out): {error}") from None
        for name, kind in given.items():
            if not isinstance(getattr(kind, "type", kind), types.Array):
                raise errors.TypingError(f"{name} must be a NumPy array for a plan, got {kind}")
        x, out = (getattr(kind, "type", kind) for kind in given.values())  # of an Optional
        return out(x, out).replace(recvr=self, pysig=names)

    def get_call_signatures(self) -> Any:
        return (), True

    def get_impl_key(self, signature: Any) -> Any:
        return PlanType


# A user's cached function holds a copy of the code here and of `run_here`. Numba's key for it holds
# the argument types, so this name retires the copy when either changes.
_sources = storage.sources_digest().encode() + Path(__file__).read_bytes()
plan_type = PlanType(f"fastequi.Plan[{hashlib.sha256(_sources).hexdigest()[:16]}]")


@register_model(PlanType)
class _PlanModel(models.StructModel):
    def __init__(self, manager: Any, kind: PlanType) -> None:
        members = [
            ("record", types.int64),
            ("call", types.voidptr),  # the list, which keeps the plan and so its record alive
            ("owner", types.MemInfoPointer(types.voidptr)),  # of the list
        ]
        super().__init__(manager, kind, members)


def _fields(context: Any, builder: Any, plan: Any) -> Any:
    return cgutils.create_struct_proxy(plan_type)(context, builder, plan)


@unbox(PlanType)
def _unbox(kind: PlanType, plan: Any, c: Any) -> Any:
    api, builder = c.pyapi, c.builder
    native = cgutils.create_struct_proxy(kind)(c.context, builder)
    address = api.object_getattr_string(plan, "_record")
    with builder.if_then(cgutils.is_not_null(builder, address), likely=True):
        native.record = api.long_as_longlong(address)
        api.decref(address)
        call = api.list_pack([plan, api.borrow_none()])
        with builder.if_then(cgutils.is_not_null(builder, call), likely=True):
            native.call, native.owner = call, api.nrt_meminfo_new_from_pyobject(call, call)
            api.decref(call)
            unboxed = builder.block

    def raise_lost_exception() -> None:
        # Numba asks for no cleanup of a list's items, so only now is it known that one will run.
        index = cgutils.intp_t(1)
        with builder.goto_block(unboxed):
            api.list_setitem(call, index, api.bool_from_bool(cgutils.true_bit))
        state, true = api.list_getitem(native.call, index), api.get_c_object("_Py_TrueStruct")
        with cgutils.if_unlikely(builder, builder.icmp_unsigned("!=", state, true)):
            api.err_set_object(api.get_type(state), state)
            builder.ret(api.get_null_object())
        api.list_setitem(native.call, index, api.make_none())

    failed = cgutils.is_null(builder, native.owner)
    return NativeValue(native._getvalue(), failed, raise_lost_exception)


@box(PlanType)
def _box(kind: PlanType, value: Any, c: Any) -> Any:
    call = _fields(c.context, c.builder, value).call
    plan = c.pyapi.list_getitem(call, c.context.get_constant(types.intp, 0))
    c.pyapi.incref(plan)
    c.context.nrt.decref(c.builder, kind, value)
    return plan


@lower_constant(PlanType)
def _refuse_constant(*_: Any) -> None:
    raise errors.TypingError(
        "a plan cannot be a global or closure variable of a jitted function; pass it as an argument"
    )


# Numba's exceptions with run-time arguments would be simpler, but if one fails to unpack on a
# `prange` thread, that thread keeps the GIL for ever. So the reason waits here, by thread.
_reasons: dict[int, tuple[list[Any], Exception]] = {}


def _find_reason(call: list[Any], obstacle: int, *arrays: tuple[Any, ...]) -> None:
    """Why jitted code did not run a plan. Each array is (typestr, data, shape, strides)."""
    reason: Exception = MemoryError(launch.NO_MEMORY)
    if obstacle == _MAPPED_TWICE:
        reason = ValueError(
            "out overlaps x, since both map one file or one block of shared memory; pass a copy "
            "of x, or call the plan from Python"
        )
    elif obstacle == _MISFIT:
        fields = "typestr", "data", "shape", "strides"
        interfaces = (dict(zip(fields, array, strict=True), version=3) for array in arrays)
        try:
            call[0](*(np.asarray(SimpleNamespace(__array_interface__=i)) for i in interfaces))
        except (TypeError, ValueError) as error:
            reason = error.with_traceback(None)
    _reasons[threading.get_ident()] = call, reason


class _Refusal(Exception):
    """Raises the reason in its own place, and notes it in the call's list.

    Numba makes an exception only once it has left jitted code, so one that was caught is not noted.
    """

    def __init__(self) -> None:
        call, error = _reasons.pop(threading.get_ident())
        if call[1] is not None:
            call[1] = error
        elif sys._getframe().f_back is None:
            # A plan kept in a container, on a thread of Numba's: nobody is left to raise it.
            traceback.print_exception(error)
        raise error


class _Given:
    """An array that a plan is called with, in traced code."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self.dtype, self.is_writable = as_dtype(kind.dtype), kind.mutable
        self.start = Value(builder.ptrtoint(array.data, I64))
        self.size = Value(array.nitems)
        self.end = self.start + self.size * self.dtype.itemsize
        self.shape, self.strides = (
            list(map(Value, cgutils.unpack_tuple(builder, sizes)))
            for sizes in (array.shape, array.strides)
        )

    def fits(self, expected: Any) -> Value:
        fits = expected.dtype.equals(_code(self.dtype)) & expected.rank.equals(len(self.shape))
        dense = constant(self.dtype.itemsize)
        sizes = [load_record(expected.shape, int, axis) for axis in range(len(self.shape))]
        axes = list(zip(self.shape, self.strides, sizes, strict=True))
        for size, stride, planned in reversed(axes):
            is_dense = stride.equals(dense) | size.equals(1) | self.size.equals(0)
            fits &= size.equals(planned) & is_dense
            dense *= size
        return fits


def _is_mapped_twice(x: _Given, out: _Given) -> Value:
    """Whether the arrays are the same memory at two addresses, as two maps of a file are.

    Then one begins within the other, at the same place in a page. So change each byte of `out`
    that could be that beginning, see whether `x` follows, and put it back.
    """
    found = Cell(constant(0, BIT))

    def compare(in_x: Value, in_out: Value) -> None:
        in_x, in_out = opaque(in_x), opaque(in_out)
        before, kept = load(in_x, _BYTE), load(in_out, _BYTE)
        store(in_out, ~kept)
        found.value |= load(in_x, _BYTE).differs(before)
        store(in_out, kept)

    def places(array: _Given, like: Value) -> Iterator[Value]:
        return loop(array.start + (like - array.start & PAGESIZE - 1), array.end, PAGESIZE)

    with when((x.size > 0) & (out.size > 0)):
        for place in places(x, out.start):
            compare(place, out.start)
        for place in places(out, x.start):
            compare(x.start, place)
    return found.value


def _explain(context: Any, builder: Any, call: Any, obstacle: Value, *arrays: _Given) -> None:
    """Call `_find_reason`, from any thread."""
    api = context.get_python_api(builder)

    def tuple_of(*items: Any) -> Any:
        packed = api.tuple_pack(items)
        for item in items:
            api.decref(item)
        return packed

    def described(array: _Given) -> Any:
        typestr = context.insert_const_string(builder.module, array.dtype.str)
        read_only = api.bool_from_bool(BIT(not array.is_writable))
        data = tuple_of(api.long_from_ssize_t(array.start.ir), read_only)
        shape, strides = (
            tuple_of(*(api.long_from_ssize_t(size.ir) for size in sizes))
            for sizes in (array.shape, array.strides)
        )
        return tuple_of(api.string_from_string(typestr), data, shape, strides)

    gil = api.gil_ensure()
    api.err_clear()  # what an earlier prange loop left on the calling thread
    api.incref(call)
    arguments = tuple_of(call, api.long_from_longlong(obstacle.ir), *map(described, arrays))
    function = api.unserialize(api.serialize_object(_find_reason))
    for reference in api.call(function, arguments), function, arguments:
        api.decref(reference)
    api.gil_release(gil)


def _refuse() -> None:
    raise _Refusal


@lower_builtin(PlanType, PlanType, types.Array, types.Array)
def _lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    plan = _fields(context, builder, values[0])
    with tracing(builder):
        x, out = (_Given(context, builder, signature.args[i], values[i]) for i in (1, 2))
        planned = load_record(Value(plan.record), _Record)
        apart = (x.end <= out.start) | (out.end <= x.start) | out.size.equals(0)
        fits = x.fits(planned.x) & out.fits(planned.out) & apart & int(out.is_writable)

        def address_of(buffer: Value) -> Value:
            given = select(buffer.equals(0), out.start, x.start)
            return select(buffer < 2, given, load_record(planned.buffers, int, buffer))

        is_done, obstacle = Cell(constant(0, BIT)), Cell(constant(_MISFIT))
        with when(fits):
            obstacle.value = select(_is_mapped_twice(x, out), _MAPPED_TWICE, _NO_MEMORY)
        with when(obstacle.value.equals(_NO_MEMORY)):  # all that can still stop it
            is_done.value = constant(1, BIT)
            for index in loop(0, planned.job_count):
                is_done.value &= launch.run_here(load_record(planned.jobs, int, index), address_of)
        with cgutils.if_unlikely(builder, (~is_done.value).ir):
            _explain(context, builder, plan.call, obstacle.value, x, out)
            context.compile_internal(builder, _refuse, types.void(), [])
    return impl_ret_borrowed(context, builder, signature.return_type, values[2])
