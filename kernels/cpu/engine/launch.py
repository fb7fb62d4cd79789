"""Run a job's tasks, on the calling thread or on several."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import prange
from numba.core import types
from numpy.typing import NDArray

from ...ir.layout import Routine
from ...ir.trace import (
    I32,
    I64,
    Cell,
    Operand,
    Value,
    branches,
    builder,
    call,
    constant,
    loop,
    loop_while,
    minimum,
    when,
)
from .compiler import entry_point, inlined, traced_routine
from .interrupts import Lookout, checkpoint, is_main_thread, lookout, raise_if, start_watch
from .memory import take_ticket
from .records import array_data, call_routine, load_record, store_record
from .target import LINE_BYTES

# Tasks may note what their scratch holds in the line before it, which starts out as zeros.
MEMO_BYTES = LINE_BYTES
NO_MEMORY = "no memory left for fastequi's scratch space"


class Job(NamedTuple):
    """Independent tasks that read two arrays and write a third."""

    worker: int
    task: int  # a routine of `Task`
    details: int  # the address of whatever that routine needs to know
    tasks: int
    pitch: int  # each thread's share of the workspace: a counter's line, the memo, the scratch
    has_long_tasks: int  # whether the wait for another thread's last task could delay Ctrl-C
    lookout: Lookout


class Task(NamedTuple):
    details: int
    x: int
    weights: int
    out: int
    scratch: int  # aligned to a line
    number: int
    watch: int  # for `checkpoint`, which a task that may take long calls as it goes


def task_routine(*operands: str) -> Callable[[Callable[..., None]], Callable[..., Routine]]:
    """`traced_routine` for a task, which gets the addresses of its operands under these names."""
    return traced_routine(Task)


def hand_over(task: Any, routine: Value, details: Value) -> None:
    """Have another routine do this task, on the same operands."""
    call_routine(routine, task._replace(details=details))


class _Share(NamedTuple):
    job: int
    x: int
    weights: int
    out: int
    workspace: int
    thread: int
    threads: int
    heeds_signals: int = 1
    ends_at_barrier: int = 0


class _Flags(NamedTuple):
    """The workspace's first line."""

    stop: int
    was_solo: int  # whether one thread did every task, and so the others were of no use


def make_job(task: int, details: int, tasks: int, scratch_bytes: int, has_long_tasks: bool) -> Job:
    pitch = LINE_BYTES + MEMO_BYTES + scratch_bytes + -scratch_bytes % LINE_BYTES
    return Job(_work(), task, details, tasks, pitch, has_long_tasks, lookout())


def _flags(workspace: Value) -> Value:
    return (workspace + (LINE_BYTES - 1)) & -LINE_BYTES


def _counter(workspace: Value, job: Any, thread: Operand) -> Value:
    """The start of a thread's share: how many of its own tasks have been taken."""
    return _flags(workspace) + LINE_BYTES + job.pitch * thread


def _busy_flag(workspace: Value, job: Any, thread: Operand) -> Value:
    return _counter(workspace, job, thread) + 8


@traced_routine(_Share)
def _work(share: Any) -> None:
    """Do this thread's own run of tasks, which keeps its cache warm, then help the others."""
    job, flags = load_record(share.job, Job), _flags(share.workspace)
    memo = _counter(share.workspace, job, share.thread) + LINE_BYTES
    store_record(memo, (0,) * (MEMO_BYTES // 8))
    watch = start_watch(job.lookout, flags, share.heeds_signals)
    task = Task(job.details, share.x, share.weights, share.out, memo + MEMO_BYTES, 0, watch)

    def run(number: Value) -> None:
        checkpoint(watch)
        call_routine(job.task, task._replace(number=number))

    for is_alone in branches(share.threads.equals(1)):
        if is_alone:
            for number in loop(0, job.tasks):
                run(number)
            continue
        waits, done = (job.has_long_tasks & share.ends_at_barrier).differs(0), Cell(constant(0))
        with when(waits):
            store_record(_busy_flag(share.workspace, job, share.thread), 1)
        for turn in loop(0, share.threads):
            for number in _tickets(share, job, (share.thread + turn) % share.threads):
                run(number)
                done.value += 1
        with when(done.value.equals(job.tasks)):
            store_record(flags, 1, _Flags._fields.index("was_solo"))
        with when(waits):
            store_record(_busy_flag(share.workspace, job, share.thread), 0)
            with when(is_main_thread(job.lookout)):
                _watch_the_others(share, job, watch)


def _watch_the_others(share: Any, job: Any, watch: Value) -> None:
    """Wait here, since no signal is heeded at Numba's barrier."""
    thread = Cell(constant(0))
    for _ in loop_while(lambda: thread.value < share.threads):
        checkpoint(watch)
        thread.value += 1 - load_record(_busy_flag(share.workspace, job, thread.value), int)


def _tickets(share: Any, job: Any, owner: Value) -> Iterator[Value]:
    """A run-time loop over the tasks in `owner`'s run that no thread has taken yet."""
    start, stop = (job.tasks * (owner + end) // share.threads for end in (0, 1))
    counter = _counter(share.workspace, job, owner)
    number = Cell(start + take_ticket(counter))
    for _ in loop_while(lambda: number.value < stop):
        yield number.value
        number.value = start + take_ticket(counter)


_BYTES = ir.IntType(8).as_pointer()


def _allocate(job_address: Value, threads: Operand) -> Value:
    """A workspace with its flags and counters at zero, or 0 if there is no memory."""
    job = load_record(job_address, Job)
    size = job.pitch * threads + 2 * LINE_BYTES
    workspace = Value(builder().ptrtoint(call("malloc", _BYTES, size.ir), I64))
    with when(workspace.differs(0)):
        store_record(_flags(workspace), _Flags(0, 0))
        for thread in loop(0, threads):
            store_record(_counter(workspace, job, thread), (0, 0))
    return workspace


def pool_workspace(job: Job, threads: int) -> NDArray[np.uint8]:
    """`_allocate` for `one_share`. Setting the first byte stops the job."""
    workspace = np.empty(job.pitch * threads + 2 * LINE_BYTES, np.uint8)
    workspace = workspace[-workspace.ctypes.data % LINE_BYTES :][: LINE_BYTES + job.pitch * threads]
    workspace[:LINE_BYTES] = workspace[LINE_BYTES:].reshape(threads, -1)[:, :LINE_BYTES] = 0
    return workspace


def _free(workspace: Value) -> None:
    call("free", ir.VoidType(), builder().inttoptr(workspace.ir, _BYTES))


def _conclude(workspace: Value) -> Value:
    """Free a workspace, raise if the job was stopped, and return `was_solo`."""
    flags = load_record(_flags(workspace), _Flags)
    _free(workspace)
    raise_if(flags.stop.differs(0))
    return flags.was_solo


def _run_share(*fields: Any) -> None:
    share: Any = _Share(*fields)
    call_routine(load_record(share.job, Job).worker, share)


def _run_pool_share(*fields: Any) -> None:
    share: Any = _Share(*fields)
    _run_share(*share)
    raise_if(share.thread.equals(0) & load_record(_flags(share.workspace), _Flags).stop.differs(0))


def run_here(job_address: Value, x: Value, weights: Value, out: Value) -> Value:
    """In a user's jitted code, run a whole job. False means that there was no memory.

    It heeds no signal, since an exception cannot leave a `prange` body.
    """
    workspace = _allocate(job_address, 1)
    with when(workspace.differs(0)):
        _run_share(job_address, x, weights, out, workspace, 0, 1, 0)
        _free(workspace)
    return workspace.differs(0)


def _limit_team(most: Value) -> Value:
    """Lower the calling thread's `numba.get_num_threads()` to `most`, and return what it was."""
    before = Value(call("get_num_threads", I64)).cast("trunc", I32).cast("sext", I64)
    _set_team(minimum(before, most))
    return before


def _set_team(threads: Value) -> None:
    call("set_num_threads", ir.VoidType(), threads.cast("trunc", I32).ir)


_start, _end = inlined(_allocate), inlined(_conclude)
_share, _pool_share = inlined(_run_share), inlined(_run_pool_share)
_limit, _restore = inlined(_limit_team), inlined(_set_team)


def _serial(job_address: int, x: Any, weights: Any, out: Any) -> None:
    workspace = _start(job_address, 1)
    if not workspace:
        raise MemoryError(NO_MEMORY)
    _share(job_address, x, weights, out, workspace, 0, 1)
    _end(workspace)


def _parallel(job_address: int, threads: int, team: int, x: Any, weights: Any, out: Any) -> int:
    workspace = _start(job_address, threads)  # here, since Numba drops errors in a prange body
    if not workspace:
        raise MemoryError(NO_MEMORY)
    a, b, c = types.int64(x), types.int64(weights), types.int64(out)
    before = _limit(team)
    for thread in prange(threads):
        _share(job_address, a, b, c, workspace, thread, threads, 1, 1)
    _restore(before)
    return _end(workspace)


def _one_share(
    job_address: int, thread: int, threads: int, workspace: Any, x: Any, weights: Any, out: Any
) -> None:
    _pool_share(job_address, x, weights, out, workspace, thread, threads)


def _arguments(integers: int, arrays: int) -> Any:
    return (types.int64,) * integers + (array_data,) * arrays


def serial() -> Callable[..., None]:
    """`run(job_address, x, weights, out)` on the calling thread."""
    return entry_point(_serial, _arguments(1, 3))


def parallel() -> Callable[..., int]:
    """`run(job_address, threads, team, x, weights, out)`, waking at most `team` of Numba's threads.

    It returns whether one thread did every task.
    """
    return entry_point(_parallel, _arguments(3, 3), parallel=True)


def one_share() -> Callable[..., None]:
    """`run(job_address, thread, threads, workspace, x, weights, out)`, for a thread pool.

    The workspace is a `pool_workspace`, and the calling thread is number 0.
    """
    return entry_point(_one_share, _arguments(3, 4))
