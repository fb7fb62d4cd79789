"""Compile on first use, and keep the machine code in Numba's disk cache.

Kernels are *routines*: C functions of one tuple of integers, compiled apart and called by address.
A problem's variants (type, tile, activation) therefore add to the compile time, not multiply it.
"""

import contextlib
import functools
import pickle
import types as python_types
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import llvmlite
import numba
from numba.core import caching, cgutils, config, serialize, types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from ...ir import storage
from ...ir.host import FEATURES
from ...ir.storage import cache_folder, digest, sources_digest
from ...ir.trace import Operand, Value, builder, integer, tracing
from . import records

OPTIONS = {"error_model": "numpy", "boundscheck": False}
Result = TypeVar("Result")


def _renamed(function: Any, name: str, variant: Hashable, scope: dict[str, Any]) -> Any:
    """A copy of `function` whose cache entry is its own.

    Numba checks only the function's own file. A name that holds every source, the variant and the
    chip gives each entry one possible content.
    """
    identity = sources_digest(), variant, config.CPU_NAME, sorted(FEATURES)
    copy = python_types.FunctionType(function.__code__, function.__globals__ | scope)
    copy.__qualname__ = f"{name}_{digest(*identity)}"
    return copy


class _Entries(NamedTuple):
    """In place of Numba's index and data files, which it trusts: one checked file for each key."""

    stem: Path

    def path(self, key: Any) -> Path:
        return Path(f"{self.stem}.{digest(key, numba.__version__, llvmlite.__version__)}.nbc")

    def load(self, key: Any) -> Any:
        content = storage.read(self.path(key))
        return None if content is None else pickle.loads(content)

    def save(self, key: Any, compiled: Any) -> None:
        storage.write(self.path(key), serialize.dumps(compiled))


class _Cache(caching.FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        folder = cache_folder() or self.cache_path
        self._cache_file = _Entries(Path(folder, self._impl.filename_base))

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own first imports its whole compiler and SciPy's BLAS: half a second, for nothing.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # the folder may have gone or filled up since
            super().save_overload(signature, compiled)


def aside(work: Callable[[], Result]) -> Result:
    """Do `work` under Numba's lock, on a thread of its own, and wait for it.

    Ctrl-C then ends the wait at once, and not the work, which would leave the compiler broken.
    """
    if global_compiler_lock.is_locked():  # by this thread
        return work()
    locked, helper = global_compiler_lock(work), ThreadPoolExecutor(1, "fastequi")
    try:
        outcome = helper.submit(locked)
    except RuntimeError:  # no new threads while Python exits
        return locked()
    else:
        outcome.exception()
    finally:
        helper.shutdown(wait=False)
    helper.shutdown()
    return outcome.result()


_alive: list[Any] = []


def _kept(compiled: Any, function: Any) -> Any:
    """Keep a function's machine code in memory, and on disk if there is a place."""
    with contextlib.suppress(RuntimeError):
        compiled._cache = _Cache(function)
    _alive.append(compiled)
    return compiled


@functools.cache
def entry_point(function: Callable[..., Any], signature: Any, parallel: bool = False) -> Any:
    """`function` compiled for calls from Python, without the GIL or a dispatch on types."""
    copy = _renamed(function, function.__name__, parallel, {})
    options = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True, "parallel": parallel}
    # Not `njit`, which NUMBA_DISABLE_JIT turns off: traced code cannot run as Python.
    return aside(lambda: _kept(CPUDispatcher(copy, {}, options | OPTIONS), copy).compile(signature))


def _address(function: Any, arguments: type) -> int:
    signature = (records.numba_type(arguments),), types.void
    compiled = _kept(CFunc(function, signature, {}, dict(OPTIONS)), function)
    compiled.compile()
    return int(compiled.address)


def jitted(function: Callable[..., int], *arguments: Operand) -> Value:
    """In traced code, call a plain Python function of integers."""
    signature = types.int64(*[types.int64] * len(arguments))
    values = [integer(argument).ir for argument in arguments]
    return Value(cpu_target.target_context.compile_internal(builder(), function, signature, values))


def inlined(function: Callable[..., Value | None]) -> Any:
    """Decorate a traced function of integers, so that an entry point can call it."""

    def generate(context: Any, into: Any, signature: Any, values: Any) -> Any:
        with tracing(into):
            result = function(*map(Value, cgutils.unpack_tuple(into, values[0])))
            return records.word(0 if result is None else result).ir

    return intrinsic(lambda _, *given: (types.int64(types.StarArgTuple(given)), generate))


def _body(arguments: Any) -> None:
    """Stands for the traced body, which `traced_routine` puts in the caller's scope."""


def _call_body(arguments: Any) -> None:
    _body(arguments)


def traced_routine(arguments: type) -> Callable[[Callable[..., None]], Callable[..., int]]:
    """Decorate a traced function of an `arguments` tuple and of constants.

    Calling the result with the constants gives the address of that variant.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., int]:
        @functools.cache
        def address(*variant: Hashable) -> int:
            def generate(context: Any, into: Any, signature: Any, values: Any) -> None:
                with tracing(into):
                    function(records.unpack(Value, into, values[0], arguments), *variant)

            body = intrinsic(lambda _, values: (types.void(values), generate))
            identity = function.__module__, variant
            copy = _renamed(_call_body, function.__name__, identity, {"_body": body})
            return aside(lambda: _address(copy, arguments))

        return address

    return decorate
