"""Omit missing cells: have two other jobs sum a block in scratch, and finish their quotient."""

from typing import Any, NamedTuple

from ...ir.layout import Address, Routine
from ...ir.trace import FLOATS, loop, select, when
from ...rules.axes import Axes, offset
from ...rules.missing import rescaled
from ..engine import target
from ..engine.blocks import Grid, locate
from ..engine.finish import finish
from ..engine.interrupts import checkpoint
from ..engine.launch import MEMO_BYTES, Task, task_routine
from ..engine.memory import load, store
from ..engine.records import call_routine, load_record, store_record


class Half(NamedTuple):
    """One of the two convolutions."""

    task: Routine
    details: Address
    scratch_at: int  # after room for its memo
    sums_at: int


class Omitting(NamedTuple):
    grid: Grid
    phases: int  # each half's tasks for one block
    values: Half
    validity: Half
    sums: Axes
    is_shared: int  # whether all channels have one total and bias; if not, the sums are planar
    is_done: Address  # for each channel, whether another job has done it; or 0
    finishing: Address


@task_routine("x", "value_weights", "validity_weights", "totals", "out")
def omitting(task: Any, size: int) -> None:
    """Its scratch begins with room for the halves' operands."""
    job, real, lanes = load_record(task.details, Omitting), FLOATS[size], target.lanes(size)
    at, block = locate(job.grid, task.number)
    start = Axes(at.images, at.groups * job.grid.whole.outputs + at.outputs, at.rows, at.columns)
    shape = Axes(block.images, block.groups * block.outputs, block.rows, block.columns)
    halves, memo = (job.values, job.validity), task.scratch - MEMO_BYTES
    with when(load_record(memo, int).equals(0)):
        store_record(memo, 1)
        for half in halves:
            store_record(task.scratch + half.scratch_at - MEMO_BYTES, (0,) * (MEMO_BYTES // 8))

    is_done = select(job.is_done.differs(0), job.is_done + 8 * start.channels, task.scratch)
    with when(job.is_done.equals(0) | load_record(is_done, int).equals(0)):
        for half, weights in zip(halves, (task.value_weights, task.validity_weights), strict=True):
            out = task.scratch + half.sums_at - offset(start, job.sums)  # so the block lands there
            store_record(task.scratch, (task.x, weights, out))
            scratch = task.scratch + half.scratch_at
            for number in loop(task.number * job.phases, (task.number + 1) * job.phases):
                checkpoint(task.watch)
                call_routine(
                    half.task, Task(half.details, task.scratch, scratch, number, task.watch)
                )

        values, validity = (task.scratch + half.sums_at for half in halves)
        planes = select(job.is_shared > 0, 1, shape.channels)
        plane_bytes = select(job.is_shared > 0, job.sums.images, job.sums.channels)
        for image in loop(0, shape.images):
            for plane in loop(0, planes):
                entry = task.totals + 2 * size * (start.channels + plane)
                total, bias = load(entry, real), load(entry + size, real)
                first = image * job.sums.images + plane * plane_bytes
                for cell in loop(first, first + plane_bytes, target.VECTOR_BYTES):
                    sums = (load(each + cell, real, lanes) for each in (values, validity))
                    store(values + cell, rescaled(*sums, total, bias))  # type: ignore[call-arg]
        finish(job.finishing, values, task.out, start, shape)
