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
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numba import njit, types
from numba.core import cgutils, errors
from numba.core.imputils import impl_ret_borrowed, lower_constant
from numba.extending import (
    NativeValue,
    box,
    intrinsic,
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_model,
    unbox,
)
from numba.np.numpy_support import as_dtype

from .dtypes import DType
from .kernels.cpu import compiler, launch
from .kernels.cpu.records import Tables, read_integer, reader


class _Expected(NamedTuple):
    dtype: int  # see `_code`
    rank: int
    shape: int  # the address of its sizes


class _Record(NamedTuple):
    job: int
    weights: int
    x: _Expected
    out: _Expected


def _code(dtype: DType) -> int:
    return zlib.crc32(dtype.str.encode())


def record(tables: Tables, job: int, weights: int, *arrays: tuple[DType, tuple[int, ...]]) -> int:
    """The address of what jitted code knows of a plan. `arrays` describe `x` and `out`."""
    expected = (_Expected(_code(dtype), len(shape), tables.add(shape)) for dtype, shape in arrays)
    return tables.add(_Record(job, weights, *expected))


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
_sources = compiler.sources_digest().encode() + Path(__file__).read_bytes()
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


make_attribute_wrapper(PlanType, "record", "_record")


def _list_of(context: Any, builder: Any, value: Any) -> Any:
    return cgutils.create_struct_proxy(plan_type)(context, builder, value).call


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
    call = _list_of(c.context, c.builder, value)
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


def _find_reason(call: list[Any], *arrays: tuple[Any, ...]) -> None:
    """Repeat a refused call in Python. Each array is (typestr, data, shape, strides)."""
    fields = "typestr", "data", "shape", "strides"
    interfaces = (dict(zip(fields, array, strict=True), version=3) for array in arrays)
    x, out = (np.asarray(SimpleNamespace(__array_interface__=given)) for given in interfaces)
    try:
        call[0](x, out)
    except (TypeError, ValueError) as error:
        _reasons[threading.get_ident()] = call, error.with_traceback(None)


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


@intrinsic
def _explain(typing_context: Any, plan: Any, x: Any, out: Any) -> Any:
    """Call `_find_reason`, from any thread."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        api = context.get_python_api(builder)

        def tuple_of(items: list[Any]) -> Any:
            packed = api.tuple_pack(items)
            for item in items:
                api.decref(item)
            return packed

        def described(kind: Any, value: Any) -> Any:
            array = context.make_array(kind)(context, builder, value)
            typestr = context.insert_const_string(builder.module, as_dtype(kind.dtype).str)
            address = api.long_from_ssize_t(builder.ptrtoint(array.data, cgutils.intp_t))
            data = tuple_of([address, api.bool_from_bool(cgutils.bool_t(not kind.mutable))])
            shape, strides = (
                tuple_of([api.long_from_ssize_t(n) for n in cgutils.unpack_tuple(builder, sizes)])
                for sizes in (array.shape, array.strides)
            )
            return tuple_of([api.string_from_string(typestr), data, shape, strides])

        gil = api.gil_ensure()
        api.err_clear()  # what an earlier prange loop left on the calling thread
        call = _list_of(context, builder, values[0])
        api.incref(call)
        arguments = tuple_of([call, described(x, values[1]), described(out, values[2])])
        function = api.unserialize(api.serialize_object(_find_reason))
        for reference in api.call(function, arguments), function, arguments:
            api.decref(reference)
        api.gil_release(gil)

    return types.void(plan, x, out), generate


@intrinsic
def _traits(typing_context: Any, array: Any) -> Any:
    """What an array's type says: the code of its dtype, and whether it may be written."""
    values = _code(as_dtype(array.dtype)), int(array.mutable)
    signature = types.UniTuple(types.int64, 2)(array)
    return signature, lambda context, builder, *_: context.get_constant_generic(
        builder, signature.return_type, values
    )


@intrinsic
def _address(typing_context: Any, array: Any) -> Any:
    """`array.ctypes.data`, without counting a reference."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.ptrtoint(data, context.get_value_type(types.int64))

    return types.int64(array), generate


_read_record = reader(_Record)
# The caller holds the arguments, and counting references would take as long as a small convolution.
_uncounted = njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **compiler.OPTIONS)


@_uncounted
def _fits(array: Any, expected: _Expected) -> bool:
    fits = _traits(array)[0] == expected.dtype and array.ndim == expected.rank
    dense = array.itemsize
    shape, strides = (*array.shape, dense), (*array.strides, dense)  # Numba cannot index ()
    for axis in range(array.ndim - 1, -1, -1):
        size = shape[axis]
        fits = fits and size == read_integer(expected.shape, axis)
        fits = fits and (strides[axis] == dense or size == 1 or array.size == 0)
        dense *= size
    return bool(fits)


@_uncounted
def _call(plan: Any, x: Any, out: Any) -> None:
    planned = _read_record(plan._record, 0)
    source, target = _address(x), _address(out)
    apart = source + x.nbytes <= target or target + out.nbytes <= source or out.size == 0
    if not (_fits(x, planned.x) and _fits(out, planned.out) and _traits(out)[1] and apart):
        _explain(plan, x, out)
        raise _Refusal
    launch.run_here(planned.job, source, planned.weights, target)


@lower_builtin(PlanType, PlanType, types.Array, types.Array)
def _lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    function = types.Dispatcher(_call)
    procedure = function.get_call_type(context.typing_context, signature.args, {})
    context.get_function(function, procedure)(builder, values)
    return impl_ret_borrowed(context, builder, signature.return_type, values[2])
