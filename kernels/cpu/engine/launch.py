"""Run a job's tasks, on the calling thread or on several."""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from llvmlite import ir
from numba import prange
from numba.core import types

from ...ir.layout import Address, Routine, size_of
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
from .interrupts import Lookout, checkpoint, is_main_thread, raise_if, start_watch
from .memory import take_ticket
from .records import array_address, array_tuple, call_routine, load_record, store_record
from .target import LINE_BYTES

# Tasks may note what their scratch holds in the line before it, which starts out as zeros.
MEMO_BYTES = LINE_BYTES
NO_MEMORY = "no memory left for fastequi's scratch space"


class Place(NamedTuple):
    """Where one of a job's operands begins."""

    buffer: int  # an index into the buffers that the job is launched on
    offset: int = 0
    alignment: int = 1  # to which the buffer's address is rounded up first


class Job(NamedTuple):
    """Independent tasks on any number of operands."""

    worker: Routine
    task: Routine  # of a `Task`
    details: Address  # of whatever that routine needs to know
    tasks: int
    places: Address
    operand_count: int
    header_bytes: int  # of the workspace: its `_Flags`, then the operands' addresses
    pitch: int  # each thread's share after that: a counter's line, the memo, the scratch
    has_long_tasks: int  # whether the wait for another thread's last task could delay Ctrl-C
    lookout: Lookout


class Task(NamedTuple):
    details: Address
    operands: Address  # of their addresses
    scratch: Address  # aligned to a line
    number: int
    watch: Address  # for `checkpoint`, which a task that may take long calls as it goes


def task_routine(*operands: str) -> Callable[[Callable[..., None]], Callable[..., Routine]]:
    """`traced_routine` for a `Task`, which also has its operands' addresses under these names."""

    def decorate(function: Callable[..., None]) -> Callable[..., Routine]:
        @traced_routine(Task)
        @functools.wraps(function)
        def with_operands(task: Any, *variant: Any) -> None:
            named = {name: load_record(task.operands, int, i) for i, name in enumerate(operands)}
            function(SimpleNamespace(**task._asdict(), **named), *variant)

        return with_operands

    return decorate


def hand_over(task: Any, routine: Value, details: Value) -> None:
    """Have another routine do this task, on the same operands."""
    call_routine(routine, Task(details, task.operands, task.scratch, task.number, task.watch))


class _Share(NamedTuple):
    job: Address
    workspace: Address
    thread: int
    threads: int
    heeds_signals: int = 1
    ends_at_barrier: int = 0


class _Flags(NamedTuple):
    stop: int
    was_solo: int  # whether one thread did every task, and so the others were of no use


def header_bytes(operands: int) -> int:
    size = size_of(_Flags) + 8 * operands
    return size + -size % LINE_BYTES


def pitch(scratch_bytes: int) -> int:
    return LINE_BYTES + MEMO_BYTES + scratch_bytes + -scratch_bytes % LINE_BYTES


def workspace_bytes(job: Any, threads: Any) -> Any:
    """With a line to spare for alignment. It serves Python's numbers and traced ones."""
    return LINE_BYTES + job.header_bytes + job.pitch * threads


def _flags(workspace: Value) -> Value:
    return (workspace + (LINE_BYTES - 1)) & -LINE_BYTES


def _operands(workspace: Value) -> Value:
    return _flags(workspace) + size_of(_Flags)


def _counter(workspace: Value, job: Any, thread: Operand) -> Value:
    """The start of a thread's share: how many of its own tasks have been taken."""
    return _flags(workspace) + job.header_bytes + job.pitch * thread


def _busy_flag(workspace: Value, job: Any, thread: Operand) -> Value:
    return _counter(workspace, job, thread) + 8


@traced_routine(_Share)
def worker(share: Any) -> None:
    """Do this thread's own run of tasks, which keeps its cache warm, then help the others."""
    job, flags = load_record(share.job, Job), _flags(share.workspace)
    memo = _counter(share.workspace, job, share.thread) + LINE_BYTES
    store_record(memo, (0,) * (MEMO_BYTES // 8))
    watch = start_watch(job.lookout, flags, share.heeds_signals)
    task = Task(job.details, _operands(share.workspace), memo + MEMO_BYTES, 0, watch)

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


def _set_up(
    job_address: Value, threads: Operand, workspace: Value, address_of: Callable[[Value], Value]
) -> None:
    """Zero a workspace's flags and counters, and find the operands in the numbered buffers."""
    job = load_record(job_address, Job)
    store_record(_flags(workspace), _Flags(0, 0))
    for thread in loop(0, threads):
        store_record(_counter(workspace, job, thread), (0, 0))
    for index in loop(0, job.operand_count):
        place = load_record(job.places, Place, index)
        start = (address_of(place.buffer) + place.alignment - 1) & -place.alignment
        store_record(_operands(workspace), start + place.offset, index)


def _set_up_for_arrays(job_address: Value, threads: Value, workspace: Value, arrays: Value) -> None:
    _set_up(job_address, threads, workspace, functools.partial(array_address, arrays))


def _allocate(job_address: Value, threads: Operand) -> Value:
    """A workspace, or 0 if there is no memory."""
    size = workspace_bytes(load_record(job_address, Job), threads)
    return Value(builder().ptrtoint(call("malloc", _BYTES, size.ir), I64))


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


def run_here(job_address: Value, address_of: Callable[[Value], Value]) -> Value:
    """In a user's jitted code, run a whole job. False means that there was no memory.

    It heeds no signal, since an exception cannot leave a `prange` body.
    """
    workspace = _allocate(job_address, 1)
    with when(workspace.differs(0)):
        _set_up(job_address, 1, workspace, address_of)
        _run_share(job_address, workspace, 0, 1, 0)
        _free(workspace)
    return workspace.differs(0)


def _limit_team(most: Value) -> Value:
    """Lower the calling thread's `numba.get_num_threads()` to `most`, and return what it was."""
    before = Value(call("get_num_threads", I64)).cast("trunc", I32).cast("sext", I64)
    _set_team(minimum(before, most))
    return before


def _set_team(threads: Value) -> None:
    call("set_num_threads", ir.VoidType(), threads.cast("trunc", I32).ir)


_new, _start, _end = inlined(_allocate), inlined(_set_up_for_arrays), inlined(_conclude)
_share, _pool_share = inlined(_run_share), inlined(_run_pool_share)
_limit, _restore = inlined(_limit_team), inlined(_set_team)


def _serial(job_address: int, buffers: Any) -> None:
    workspace = _new(job_address, 1)
    if not workspace:
        raise MemoryError(NO_MEMORY)
    _start(job_address, 1, workspace, buffers)
    _share(job_address, workspace, 0, 1)
    _end(workspace)


def _parallel(job_address: int, threads: int, team: int, buffers: Any) -> int:
    workspace = _new(job_address, threads)  # here, since Numba drops errors in a prange body
    if not workspace:
        raise MemoryError(NO_MEMORY)
    _start(job_address, threads, workspace, buffers)
    before = _limit(team)
    for thread in prange(threads):
        _share(job_address, workspace, thread, threads, 1, 1)
    _restore(before)
    return _end(workspace)


def _start_pool(job_address: int, threads: int, workspace: int, buffers: Any) -> None:
    _start(job_address, threads, workspace, buffers)


def _one_share(job_address: int, workspace: int, thread: int, threads: int) -> None:
    _pool_share(job_address, workspace, thread, threads)


def serial() -> Callable[..., None]:
    """`run(job_address, buffers)` on the calling thread. The buffers are a tuple of arrays."""
    return entry_point(_serial, (types.int64, array_tuple))


def parallel() -> Callable[..., int]:
    """`run(job_address, threads, team, buffers)`, waking at most `team` of Numba's threads.

    It returns whether one thread did every task.
    """
    return entry_point(_parallel, (*[types.int64] * 3, array_tuple), parallel=True)


def for_pool() -> tuple[Callable[..., None], Callable[..., None]]:
    """`_start_pool` and `_one_share`, for a thread pool in which the caller is thread 0.

    The caller provides the workspace. Setting its first aligned byte stops the job.
    """
    start = entry_point(_start_pool, (*[types.int64] * 3, array_tuple))
    return start, entry_point(_one_share, (types.int64,) * 4)
