"""The thread count, and the choice of what runs a job's threads."""

import contextlib
import functools
import importlib
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from threading import Lock
from time import perf_counter
from typing import Any

import numba
import numpy as np

from ...kernels.cpu.engine import compiler, launch
from ...kernels.cpu.engine.target import LINE_BYTES
from ...problem.options import integer
from ...program.executable import Buffers
from . import forks


def _first_count() -> int:
    most: int = numba.config.NUMBA_NUM_THREADS
    try:
        asked = int(os.environ["OMP_NUM_THREADS"].split(",")[0])  # the rest are for nested regions
    except (KeyError, ValueError):
        return most
    return asked if 0 < asked < most and "NUMBA_NUM_THREADS" not in os.environ else most


count = _first_count()

# The least work, in cycles, that repays waking one more thread.
_NUMBA_GRAIN, _POOL_GRAIN = 10_000, 300_000
# OpenMP spins until every thread has arrived, which takes milliseconds if one has no core. Jobs
# that one thread twice did alone meanwhile then stay on the caller's for a few times as long.
_STALL_SECONDS, _PAUSE_STALLS, _LONGEST_PAUSE = 1e-3, 4, 0.1
_paused_until = 0.0


def set_num_threads(n: int) -> None:
    """Use at most `n` threads for each call, in the whole process. Results do not depend on it."""
    global count
    count = integer("n", n, 1)


def get_num_threads() -> int:
    """The most threads that one call uses; at first `NUMBA_NUM_THREADS` or `OMP_NUM_THREADS`."""
    return count


_is_single = ContextVar("is_single", default=False)


@contextlib.contextmanager
def single() -> Iterator[None]:
    """Keep the calling thread's jobs on that thread, for a caller that fills the cores itself."""
    token = _is_single.set(True)
    try:
        yield
    finally:
        _is_single.reset(token)


def _start_layer() -> None:
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        numba.get_num_threads()
    finally:
        if start_method is None:  # Numba asks for it, which fixes it
            multiprocessing.set_start_method(None, force=True)


def _would_start_tbb() -> bool:
    asked = str(numba.config.THREADING_LAYER).lower()
    first = numba.config.THREADING_LAYER_PRIORITY[0] if asked == "default" else asked
    with contextlib.suppress(ImportError):
        if first not in ("omp", "workqueue"):
            return bool(importlib.import_module("numba.np.ufunc.tbbpool"))
    return False


@functools.cache
def layer() -> str:
    """Numba's threading layer, or "pool" where launching on it could end the process.

    workqueue aborts if two threads launch at once, and GNU OpenMP does not survive a fork.
    """
    if forks.is_child:
        return "pool"
    if _would_start_tbb():
        with compiler.global_compiler_lock:
            _start_layer()  # here, since only the thread that started TBB may fork
    else:
        # Starting OpenMP overwrites its thread's own count, which is also PyTorch's.
        compiler.aside(_start_layer)
    name: str = numba.threading_layer()
    return "pool" if name == "workqueue" else name


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "fastequi")


def _after_fork() -> None:
    layer.cache_clear()
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def worthwhile(cycles: float, available: int) -> int:
    """How many threads to give work that takes one thread `cycles`."""
    grain = _POOL_GRAIN if available > 1 and layer() == "pool" else _NUMBA_GRAIN
    return max(1, min(available, int(cycles / grain)))


def launcher(job: launch.Job, address: int, threads: int) -> Callable[[Buffers], None]:
    """`run(buffers)` for the job stored at `address`."""
    serial = functools.partial(launch.serial(), address)
    if count == 1:
        return serial
    # Compiled even for a small job, so that a larger image later compiles nothing.
    entry: Any = launch.for_pool() if layer() == "pool" else launch.parallel()
    if threads == 1:
        return serial

    stalls = 0  # in a row

    def run(buffers: Buffers) -> None:
        nonlocal stalls
        used, start = min(threads, count), perf_counter()
        if used == 1 or (stalls > 1 and start < _paused_until) or _is_single.get():
            serial(buffers)
        elif layer() == "pool":
            _run_on_pool(job, address, used, buffers)
        elif entry(address, used, count, buffers) and perf_counter() > start + _STALL_SECONDS:
            stalls += 1
            _pause(perf_counter() - start)
        else:
            stalls = 0

    return run


def _pause(stall: float) -> None:
    global _paused_until
    _paused_until = perf_counter() + min(_PAUSE_STALLS * stall, _LONGEST_PAUSE)


def _run_on_pool(job: launch.Job, address: int, threads: int, buffers: Buffers) -> None:
    start, share = launch.for_pool()
    workspace = np.empty(launch.workspace_bytes(job, threads), np.uint8)
    workspace = workspace[-workspace.ctypes.data % LINE_BYTES :]
    start(address, threads, workspace.ctypes.data, buffers)
    gates, is_over = [Lock() for _ in range(1, threads)], False

    def assist(thread: int, gate: Lock) -> None:
        with gate:
            if not is_over:  # or else no task is left, and the job itself may be gone
                share(address, workspace.ctypes.data, thread, threads)

    def wait(stop: bool) -> None:
        """Until no helper writes, even if Ctrl-C comes meanwhile."""
        nonlocal is_over
        try:
            workspace[0], is_over = stop, True
            for gate in gates:
                with gate:
                    pass
        except BaseException:
            wait(stop=True)
            raise

    try:
        with contextlib.suppress(RuntimeError):  # no new threads while Python exits
            for helper in enumerate(gates, 1):
                _pool().submit(assist, *helper)
        share(address, workspace.ctypes.data, 0, threads)
        wait(stop=False)
    except BaseException:
        wait(stop=True)
        raise
