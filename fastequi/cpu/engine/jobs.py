"""What a CPU planner hands back, and how that becomes a function of the buffers."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ...kernels.cpu.engine import launch
from ...kernels.cpu.engine.blocks import Extent
from ...kernels.cpu.engine.interrupts import lookout
from ...kernels.cpu.engine.launch import Job, Place
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.repeat import Repeated, repeated
from ...kernels.ir.layout import Address, Routine
from ...problem.geometry import round_up
from ...program.executable import Buffers
from ...program.steps import Operand, Step
from . import threads
from .blocking import Blocking

_LONG_TASK_CYCLES = 3_000_000  # far below what delays Ctrl-C, since subnormals and NaNs take longer


class Work(NamedTuple):
    """A job, short of its operands."""

    task: Routine  # of a `launch.Task`
    details: Any  # the record that it reads
    tables: Tables  # what that record points into
    blocking: Blocking
    scratch_bytes: int = 0  # for each thread


class Launch(NamedTuple):
    work: Work
    operands: tuple[Operand, ...]  # in the order in which the task's routine names them
    notes: dict[str, str] | None = None  # for a printed plan


class Script(NamedTuple):
    """Launches with Python between them.

    `function` gets a callable that runs each launch, and then each of `arrays` as NumPy's.
    """

    function: Callable[..., None]
    launches: Sequence[Launch]
    arrays: tuple[Operand, ...]

    @property
    def operands(self) -> list[Operand]:
        return [*self.arrays, *(each for launch in self.launches for each in launch.operands)]


Planned = Iterable[Launch | Script | Step]
StepPlanner = Callable[[Step, int], Planned]  # of a step and the threads that it may use


def spread(tasks: int, cycles: float, available: int) -> Blocking:
    """For tasks that are no blocks of the output, and take `cycles` in all."""
    workers = threads.worthwhile(cycles, min(available, tasks))
    return Blocking(Extent(1, 1, 1, 1, 1), tasks, workers, cycles / workers)


def repeating(work: Work, axes: list[tuple[int, ...]], available: int) -> Work:
    """`work` for each index on some axes. An axis is a size, then each operand's stride."""
    tables, count = Tables(), math.prod(axis[0] for axis in axes)
    tables.keep(work.tables)
    (block, tasks, workers, cycles), operands = work.blocking, len(axes[0]) - 1
    at = round_up(work.scratch_bytes, 8)
    details = Repeated(
        task=work.task,
        details=tables.add(work.details),
        tasks=tasks,
        operand_count=operands,
        operands_at=at,
        axes=tables.add(axes[::-1]),
        axis_count=len(axes),
    )
    blocking = spread(count * tasks, count * cycles * workers, available)._replace(block=block)
    return Work(repeated(), details, tables, blocking, at + 8 * operands)


class Launcher(NamedTuple):
    run: Callable[[Buffers], None]
    job: Address


def launcher(work: Work, places: Sequence[Place]) -> Launcher:
    tables, (_, tasks, workers, cycles) = Tables(), work.blocking[:4]
    tables.keep(work.tables)
    job = Job(
        worker=launch.worker(),
        task=work.task,
        details=tables.add(work.details),
        tasks=tasks,
        places=tables.add(places),
        operand_count=len(places),
        header_bytes=launch.header_bytes(len(places)),
        pitch=launch.pitch(work.scratch_bytes),
        has_long_tasks=cycles * workers > tasks * _LONG_TASK_CYCLES,
        lookout=lookout(),
    )
    address = tables.add(job)
    run = threads.launcher(job, address, workers)
    vars(run)["tables"] = tables  # which must last as long as it does
    return Launcher(run, address)


class Schedule(NamedTuple):
    """How one algorithm does a convolution."""

    algorithm: str
    work: Work
    key: Hashable  # equal for schedules that can share packed weights
    packing: Any  # a `Packing`, or a function of the weight and the bias
