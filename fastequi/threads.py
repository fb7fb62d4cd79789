"""The thread count, and the choice of what runs a job's threads."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from threading import Lock
from time import perf_counter
from typing import Any

import numba

from .kernels.cpu import launch
from .options import integer

count: int = numba.config.NUMBA_NUM_THREADS

# The least work, in cycles, that repays waking one more thread.
_NUMBA_GRAIN, _POOL_GRAIN = 10_000, 300_000
# OpenMP spins until every thread has arrived, which takes milliseconds if one has no core. Jobs
# that one thread twice did alone meanwhile then stay on the caller's for a few times as long.
_STALL_SECONDS, _PAUSE_STALLS, _LONGEST_PAUSE = 1e-3, 4, 0.1
_paused_until = 0.0
_FORKED_WITHOUT_EXEC = 0x40  # in the flags of /proc/self/stat


def set_num_threads(n: int) -> None:
    """Use at most `n` threads for each call, in the whole process. Results do not depend on it."""
    global count
    count = integer("n", n, 1)


def get_num_threads() -> int:
    """The most threads that one call uses; at first Numba's `NUMBA_NUM_THREADS`."""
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


def _was_forked() -> bool:
    """Whether this process is a fork, even one made before fastequi was imported."""
    try:
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


_forked = _was_forked()


@functools.cache
def layer() -> str:
    """Numba's threading layer, or "pool" where launching on it could end the process.

    workqueue aborts if two threads launch at once, and GNU OpenMP does not survive a fork.
    """
    if _forked:
        return "pool"
    numba.get_num_threads()  # starts the layer
    name: str = numba.threading_layer()
    return "pool" if name == "workqueue" else name


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "fastequi")


def _after_fork() -> None:
    global _forked
    _forked = True
    layer.cache_clear()
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def worthwhile(cycles: float, available: int) -> int:
    """How many threads to give work that takes one thread `cycles`."""
    grain = _POOL_GRAIN if available > 1 and layer() == "pool" else _NUMBA_GRAIN
    return max(1, min(available, int(cycles / grain)))


def launcher(job: launch.Job, address: int, threads: int) -> Callable[[Any, Any, Any], None]:
    """`run(x, weights, out)` for the job stored at `address`."""
    serial = functools.partial(launch.serial(), address)
    if count == 1:
        return serial
    # Compiled even for a small job, so that a larger image later compiles nothing.
    entry = launch.one_share() if layer() == "pool" else launch.parallel()
    if threads == 1:
        return serial

    stalls = 0  # in a row

    def run(x: Any, weights: Any, out: Any) -> None:
        nonlocal stalls
        used, start = min(threads, count), perf_counter()
        if used == 1 or (stalls > 1 and start < _paused_until) or _is_single.get():
            serial(x, weights, out)
        elif layer() == "pool":
            _run_on_pool(job, address, used, x, weights, out)
        elif (
            entry(address, used, count, x, weights, out) and perf_counter() > start + _STALL_SECONDS
        ):
            stalls += 1
            _pause(perf_counter() - start)
        else:
            stalls = 0

    return run


def _pause(stall: float) -> None:
    global _paused_until
    _paused_until = perf_counter() + min(_PAUSE_STALLS * stall, _LONGEST_PAUSE)


def _run_on_pool(job: launch.Job, address: int, threads: int, *arrays: Any) -> None:
    workspace, share = launch.pool_workspace(job, threads), launch.one_share()
    gates, is_over = [Lock() for _ in range(1, threads)], False

    def assist(thread: int, gate: Lock) -> None:
        with gate:
            if not is_over:  # or else no task is left, and the job itself may be gone
                share(address, thread, threads, workspace, *arrays)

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
        share(address, 0, threads, workspace, *arrays)
        wait(stop=False)
    except BaseException:
        wait(stop=True)
        raise
