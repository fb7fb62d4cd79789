"""Run several jobs that read one array and write parts of another, as one job.

The jobs advance in step, so what one has brought into the cache is still there for the next.
"""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import loop, when
from ..engine.interrupts import checkpoint
from ..engine.launch import MEMO_BYTES, Task, task_routine
from ..engine.records import call_routine, load_record, store_record
from ..engine.target import LINE_BYTES


class Member(NamedTuple):
    task: Routine
    details: Address
    tasks: int
    first_operand: int
    # The offset of `launch.pitch` bytes, which members of equal details share. The first word
    # says whose the memo is.
    workspace: int


class Lockstep(NamedTuple):
    members: Address
    member_count: int
    tasks: int


@task_routine()
def lockstep(task: Any) -> None:
    """Its operands are those of each member in turn."""
    whole, started = load_record(task.details, Lockstep), task.scratch - MEMO_BYTES
    with when(load_record(started, int).equals(0)):
        store_record(started, 1)
        for index in loop(0, whole.member_count):
            store_record(task.scratch + load_record(whole.members, Member, index).workspace, -1)

    for index in loop(0, whole.member_count):
        member = load_record(whole.members, Member, index)
        owner, operands = task.scratch + member.workspace, task.operands + 8 * member.first_operand
        memo = owner + LINE_BYTES
        with when(load_record(owner, int).differs(index)):
            store_record(owner, index)
            store_record(memo, (0,) * (MEMO_BYTES // 8))
        for number in loop(*((task.number + i) * member.tasks // whole.tasks for i in (0, 1))):
            checkpoint(task.watch)
            own = Task(member.details, operands, memo + MEMO_BYTES, number, task.watch)
            call_routine(member.task, own)
