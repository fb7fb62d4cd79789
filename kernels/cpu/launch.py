"""Run a job's tasks, on the calling thread or on several."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import prange
from numba.core import types

from .compiler import entry_point, helper, routine
from .records import array_data, invoke, reader, take_ticket, write
from .target import LINE_BYTES

# Tasks may note what their scratch holds in the line before it, which starts out as zeros.
MEMO_BYTES = LINE_BYTES
_MEMO_WORDS = MEMO_BYTES // 8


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


_read_job = reader(Job)
_malloc = types.ExternalFunction("malloc", types.int64(types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))


@routine(_Share)
def _work(share: _Share) -> None:
    """Do this thread's own run of tasks, which keeps its cache warm, then help the others."""
    job = _read_job(share.job, 0)
    first = share.workspace + -share.workspace % LINE_BYTES
    memo = first + share.thread * job.pitch + LINE_BYTES
    scratch = memo + MEMO_BYTES
    for word in range(_MEMO_WORDS):
        write(memo, word, 0)
    if share.threads == 1:
        for number in range(job.tasks):
            invoke(job.task, Task(job.details, share.x, share.weights, share.out, scratch, number))
        return
    for turn in range(share.threads):
        owner = (share.thread + turn) % share.threads
        start, stop = job.tasks * owner // share.threads, job.tasks * (owner + 1) // share.threads
        while True:
            number = start + take_ticket(first + owner * job.pitch)
            if number >= stop:
                break
            invoke(job.task, Task(job.details, share.x, share.weights, share.out, scratch, number))


@helper
def _workspace(job: Job, threads: int) -> int:
    workspace = _malloc(threads * job.pitch + LINE_BYTES)
    if workspace == 0:
        raise MemoryError("no memory left for fastequi's scratch space")
    for thread in range(threads):
        write(workspace + -workspace % LINE_BYTES + thread * job.pitch, 0, 0)
    return workspace


@helper
def run_here(job_address: int, x: int, weights: int, out: int) -> None:
    """Run a whole job on this thread, from jitted code."""
    job = _read_job(job_address, 0)
    workspace = _workspace(job, 1)
    invoke(job.worker, _Share(job_address, x, weights, out, workspace, 0, 1))
    _free(workspace)


def _serial(job_address: int, x: Any, weights: Any, out: Any) -> None:
    run_here(job_address, types.int64(x), types.int64(weights), types.int64(out))


def _parallel(job_address: int, threads: int, x: Any, weights: Any, out: Any) -> None:
    job = _read_job(job_address, 0)
    worker, workspace = job.worker, _workspace(job, threads)
    a, b, c = types.int64(x), types.int64(weights), types.int64(out)
    for thread in prange(threads):
        invoke(worker, _Share(job_address, a, b, c, workspace, types.int64(thread), threads))
    _free(workspace)


def _one_share(
    job_address: int, thread: int, threads: int, workspace: Any, x: Any, weights: Any, out: Any
) -> None:
    a, b, c = types.int64(x), types.int64(weights), types.int64(out)
    share = _Share(job_address, a, b, c, types.int64(workspace), thread, threads)
    invoke(_read_job(job_address, 0).worker, share)


def _signature(integers: int, arrays: int) -> Any:
    return types.void(*[types.int64] * integers, *[array_data] * arrays)


def serial() -> Callable[..., None]:
    """`run(job_address, x, weights, out)` on the calling thread."""
    return entry_point(_serial, _signature(1, 3))


def parallel() -> Callable[..., None]:
    """`run(job_address, threads, x, weights, out)` on Numba's threads."""
    return entry_point(_parallel, _signature(2, 3), parallel=True)


def one_share() -> Callable[..., None]:
    """`run(job_address, thread, threads, workspace, x, weights, out)`, for a thread pool.

    The workspace is a line-aligned array of `threads * job.pitch` bytes; each share's first word
    starts at zero.
    """
    return entry_point(_one_share, _signature(3, 4))
