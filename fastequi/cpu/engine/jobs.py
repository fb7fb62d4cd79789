"""Turn a planned job into a schedule."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ...kernels.cpu.engine import launch, target
from ...kernels.cpu.engine.blocks import Extent
from ...kernels.cpu.engine.records import Tables
from ...problem.convolution import Problem
from ...program.schedule import Schedule
from . import threads
from .blocking import Blocking

_LONG_TASK_CYCLES = 3_000_000  # far below what delays Ctrl-C, since subnormals and NaNs take longer


class Work(NamedTuple):
    task: int  # the address of a routine of `launch.Task`
    details: Any  # the record that it reads
    tables: Tables  # what that record points into
    blocking: Blocking
    scratch_bytes: int = 0  # for each thread


def spread(tasks: int, cycles: float, available: int) -> Blocking:
    """For tasks that are no blocks of the output, and take `cycles` in all."""
    workers = threads.worthwhile(cycles, min(available, tasks))
    return Blocking(Extent(1, 1, 1, 1, 1), tasks, workers, cycles / workers)


def launcher(work: Work) -> tuple[Callable[[Any, Any, Any], None], launch.Job, int]:
    """`run(x, weights, out)`, its job and the job's address. They need `work.tables` alive."""
    details, (_, tasks, workers, cycles) = work.tables.add(work.details), work.blocking
    has_long_tasks = cycles * workers > tasks * _LONG_TASK_CYCLES
    job = launch.make_job(work.task, details, tasks, work.scratch_bytes, has_long_tasks)
    address = work.tables.add(job)
    return threads.launcher(job, address, workers), job, address


def schedule(
    problem: Problem,
    algorithm: str,
    work: Work,
    preparation: Hashable = None,
    prepare: Callable[..., Any] = lambda *_: None,
) -> Schedule:
    (run, job, address), workers = launcher(work), work.blocking.threads
    return Schedule(
        problem,
        f"cpu ({target.NAME})",
        algorithm,
        workers,
        job.tasks,
        workers * job.pitch,
        preparation,
        prepare,
        run,
        address,
        work.tables,
        cycles=work.blocking.cycles,
    )
