"""Let Ctrl-C stop machine code.

Python runs signal handlers only when its main thread asks. So a job's loops pass checkpoints, at
which that thread asks now and then. If a handler raises, every thread leaves at its next one.
"""

import ctypes
import os
import sys
import threading
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from ...ir.layout import Address, Routine, size_of
from ...ir.trace import I32, I64, Operand, Value, builder, call, when
from .compiler import traced_routine
from .records import call_routine, load_record, store_record

_CHECKPOINTS = 8  # for each reading of the clock
_NANOSECONDS = 100_000_000  # between questions to Python, each of which may wait 5 ms for the GIL

_main_thread = ctypes.c_int64(threading.main_thread().ident or 0)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_child=lambda: setattr(_main_thread, "value", threading.get_ident())
    )


class Lookout(NamedTuple):
    """The addresses that a job needs, to heed signals."""

    look: Routine
    main_thread: Address


class _Watch(NamedTuple):
    """One thread's state."""

    left: int  # checkpoints before the next look; a look leaves it negative to say stop
    due: int  # when to ask Python next; 0 before the first look
    stop: Address  # of the flag that the job's threads share
    lookout: Lookout


class _Look(NamedTuple):
    watch: Address


def lookout() -> Lookout:
    return Lookout(_look(), ctypes.addressof(_main_thread))


def start_watch(lookout: Any, stop: Value, heeds: Operand) -> Value:
    """In traced code, the address of a new watch, which lasts until the routine returns."""
    room = cgutils.alloca_once(builder(), ir.ArrayType(I64, size_of(_Watch) // 8))
    watch = Value(builder().ptrtoint(room, I64))
    lookout = lookout._replace(main_thread=lookout.main_thread * heeds)
    store_record(watch, _Watch(_CHECKPOINTS, 0, stop, lookout))
    return watch


def checkpoint(watch: Value, is_rare: bool = False) -> None:
    """In a routine, return if the job is to stop. Its caller goes on to its own next checkpoint.

    They may be 20 ms apart. A rare one always reads the clock, and may be ten times as far.
    """
    left = load_record(watch, int) - (_CHECKPOINTS + 1 if is_rare else 1)
    store_record(watch, left)
    with cgutils.if_unlikely(builder(), (left < 0).ir):
        call_routine(load_record(watch, _Watch).lookout.look, _Look(watch))
        with when(load_record(watch, int) < 0):
            cpu_target.target_context.call_conv.return_native_none(builder())


def raise_if(is_stopped: Value) -> None:
    """In an entry point, pass on the exception that a signal handler left on this thread."""
    with cgutils.if_unlikely(builder(), is_stopped.ir):
        cpu_target.target_context.call_conv.return_exc(builder())


def is_main_thread(lookout: Any) -> Value:
    ident = call("PyThread_get_thread_ident", ir.IntType(8 * ctypes.sizeof(ctypes.c_ulong)))
    return load_record(lookout.main_thread, int).equals(Value(builder().zext(ident, I64)))


def _now() -> Value:
    """Nanoseconds, from Python's own clock, which needs no GIL."""
    if sys.version_info < (3, 13):
        return Value(call("_PyTime_GetMonotonicClock", I64))
    result = cgutils.alloca_once(builder(), I64)
    call("PyTime_MonotonicRaw", I32, result)
    return Value(builder().load(result))


def _handler_raises() -> Value:
    state = call("PyGILState_Ensure", I32)
    failure = Value(call("PyErr_CheckSignals", I32))
    call("PyGILState_Release", ir.VoidType(), state)
    return failure.differs(0)


@traced_routine(_Look)
def _look(given: Any) -> None:
    watch = load_record(given.watch, _Watch)
    with when(load_record(watch.stop, int).equals(0)):
        store_record(given.watch, _CHECKPOINTS)
        with (
            when(watch.lookout.main_thread.differs(0)),
            when(is_main_thread(watch.lookout)),
            when(_now() >= watch.due),
        ):
            with when(watch.due.differs(0)), when(_handler_raises()):
                store_record(watch.stop, 1)
                store_record(given.watch, -1)
            store_record(given.watch, _now() + _NANOSECONDS, _Watch._fields.index("due"))
