"""Run several jobs that read one array and write parts of another, as one job.

The jobs advance in step, so what one has brought into the cache is still there for the next.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba.core import types

from ...ir.trace import loop, when
from ..engine.compiler import entry_point, traced_routine
from ..engine.interrupts import checkpoint
from ..engine.launch import MEMO_BYTES, Job, Task
from ..engine.records import array_data, call_routine, load_record, store_record
from ..engine.target import LINE_BYTES


class Member(NamedTuple):
    job: int
    out: int  # offsets in bytes
    workspace: int  # `Job.pitch` bytes, shared by members of one job; the first word says whose


class Members(NamedTuple):
    members: int
    member_count: int
    tasks: int


def _address(array: Any) -> Any:
    return types.int64(array)


def address_reader() -> Callable[[Any], int]:
    """`array.ctypes.data` in a tenth of the time."""
    return entry_point(_address, types.int64(array_data))


@traced_routine(Task)
def together(task: Any) -> None:
    """`task.weights` lists the address of each member's weights."""
    whole, started = load_record(task.details, Members), task.scratch - MEMO_BYTES
    with when(load_record(started, int).equals(0)):
        store_record(started, 1)
        for index in loop(0, whole.member_count):
            store_record(task.scratch + load_record(whole.members, Member, index).workspace, -1)

    for index in loop(0, whole.member_count):
        member = load_record(whole.members, Member, index)
        job, owner = load_record(member.job, Job), task.scratch + member.workspace
        memo, weights = owner + LINE_BYTES, load_record(task.weights, int, index)
        with when(load_record(owner, int).differs(index)):
            store_record(owner, index)
            store_record(memo, (0,) * (MEMO_BYTES // 8))
        for number in loop(*((task.number + i) * job.tasks // whole.tasks for i in (0, 1))):
            checkpoint(task.watch)
            out = task.out + member.out
            own = Task(job.details, task.x, weights, out, memo + MEMO_BYTES, number, task.watch)
            call_routine(job.task, own)
