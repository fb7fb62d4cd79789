"""Run another job's tasks once for each batch of a stack."""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import Cell, loop
from .launch import Task, task_routine
from .records import call_routine, load_record, store_record


class Repeated(NamedTuple):
    task: Routine
    details: Address
    tasks: int  # for one batch
    operand_count: int
    operands_at: int  # where in scratch a batch's own addresses go
    axes: Address  # for each, the last first: its size, and its stride in each operand
    axis_count: int


@task_routine()
def repeated(task: Any) -> None:
    job = load_record(task.details, Repeated)
    operands = task.scratch + job.operands_at
    for operand in loop(0, job.operand_count):
        address, rest = (
            Cell(load_record(task.operands, int, operand)),
            Cell(task.number // job.tasks),
        )
        for axis in loop(0, job.axis_count):
            row = job.axes + 8 * axis * (1 + job.operand_count)
            size = load_record(row, int)
            address.value += rest.value % size * load_record(row, int, 1 + operand)
            rest.value //= size
        store_record(operands, address.value, operand)
    call_routine(
        job.task, Task(job.details, operands, task.scratch, task.number % job.tasks, task.watch)
    )
