"""Run a job's tasks, on the calling thread or on several."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import prange
from numba.core import types

from ..trace import (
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
    when,
)
from .compiler import entry_point, inlined, traced_routine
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


class Task(NamedTuple):
    details: int
    x: int
    weights: int
    out: int
    scratch: int  # aligned to a line
    number: int


class _Share(NamedTuple):
    job: int
    x: int
    weights: int
    out: int
    workspace: int
    thread: int
    threads: int


def make_job(task: int, details: int, tasks: int, scratch_bytes: int) -> Job:
    pitch = LINE_BYTES + MEMO_BYTES + scratch_bytes + -scratch_bytes % LINE_BYTES
    return Job(_work(), task, details, tasks, pitch)


def _counter(workspace: Value, job: Any, thread: Operand) -> Value:
    """The start of a thread's share: how many of its own tasks have been taken."""
    return ((workspace + (LINE_BYTES - 1)) & -LINE_BYTES) + job.pitch * thread


def _solo_flag(workspace: Value, job: Any) -> Value:
    """Where a thread notes that it did every task, and so the others were of no use."""
    return _counter(workspace, job, 0) + 8


@traced_routine(_Share)
def _work(share: Any) -> None:
    """Do this thread's own run of tasks, which keeps its cache warm, then help the others."""
    job = load_record(share.job, Job)
    memo = _counter(share.workspace, job, share.thread) + LINE_BYTES
    store_record(memo, (0,) * (MEMO_BYTES // 8))
    task = Task(job.details, share.x, share.weights, share.out, memo + MEMO_BYTES, 0)
    for is_alone in branches(share.threads.equals(1)):
        if is_alone:
            for number in loop(0, job.tasks):
                call_routine(job.task, task._replace(number=number))
            continue
        done = Cell(constant(0))
        for turn in loop(0, share.threads):
            for number in _tickets(share, job, (share.thread + turn) % share.threads):
                call_routine(job.task, task._replace(number=number))
                done.value += 1
        with when(done.value.equals(job.tasks)):
            store_record(_solo_flag(share.workspace, job), 1)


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
    """A workspace with its counters at zero, or 0 if there is no memory."""
    job = load_record(job_address, Job)
    size = job.pitch * threads + LINE_BYTES
    workspace = Value(builder().ptrtoint(call("malloc", _BYTES, size.ir), I64))
    with when(workspace.differs(0)):
        for thread in loop(0, threads):
            store_record(_counter(workspace, job, thread), (0, 0))
    return workspace


def _release(job_address: Value, workspace: Value) -> Value:
    """Free a workspace, and return whether one of several threads did every task."""
    was_solo = load_record(_solo_flag(workspace, load_record(job_address, Job)), int)
    call("free", ir.VoidType(), builder().inttoptr(workspace.ir, _BYTES))
    return was_solo


def _run_share(*fields: Any) -> None:
    share: Any = _Share(*fields)
    call_routine(load_record(share.job, Job).worker, share)


def run_here(job_address: Value, x: Value, weights: Value, out: Value) -> Value:
    """In traced code, run a whole job on this thread. False means that there was no memory."""
    workspace = _allocate(job_address, 1)
    with when(workspace.differs(0)):
        _run_share(job_address, x, weights, out, workspace, 0, 1)
        _release(job_address, workspace)
    return workspace.differs(0)


_here, _share = inlined(run_here), inlined(_run_share)
_start, _end = inlined(_allocate), inlined(_release)


def _serial(job_address: int, x: Any, weights: Any, out: Any) -> None:
    if not _here(job_address, x, weights, out):
        raise MemoryError(NO_MEMORY)


def _parallel(job_address: int, threads: int, x: Any, weights: Any, out: Any) -> int:
    workspace = _start(job_address, threads)  # here, since Numba drops errors in a prange body
    if not workspace:
        raise MemoryError(NO_MEMORY)
    a, b, c = types.int64(x), types.int64(weights), types.int64(out)
    for thread in prange(threads):
        _share(job_address, a, b, c, workspace, thread, threads)
    return _end(job_address, workspace)


def _one_share(
    job_address: int, thread: int, threads: int, workspace: Any, x: Any, weights: Any, out: Any
) -> None:
    _share(job_address, x, weights, out, workspace, thread, threads)


def _arguments(integers: int, arrays: int) -> Any:
    return (types.int64,) * integers + (array_data,) * arrays


def serial() -> Callable[..., None]:
    """`run(job_address, x, weights, out)` on the calling thread."""
    return entry_point(_serial, _arguments(1, 3))


def parallel() -> Callable[..., int]:
    """`run(job_address, threads, x, weights, out)` on Numba's threads.

    It returns whether one thread did every task.
    """
    return entry_point(_parallel, _arguments(2, 3), parallel=True)


def one_share() -> Callable[..., None]:
    """`run(job_address, thread, threads, workspace, x, weights, out)`, for a thread pool.

    The workspace is a line-aligned array of `threads * job.pitch` bytes; each share's first word
    starts at zero.
    """
    return entry_point(_one_share, _arguments(3, 4))
