"""Turn a planned job into a schedule."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .. import threads
from ..kernels.cpu import launch, target
from ..kernels.cpu.records import Tables
from ..problem import Problem
from ..schedule import Schedule
from .blocking import Blocking


class Work(NamedTuple):
    task: int  # the address of a routine of `launch.Task`
    details: Any  # the record that it reads
    tables: Tables  # what that record points into
    blocking: Blocking
    scratch_bytes: int = 0  # for each thread


def schedule(
    problem: Problem,
    algorithm: str,
    work: Work,
    preparation: Hashable = None,
    prepare: Callable[..., Any] = lambda *_: None,
) -> Schedule:
    tables, (_, tasks, workers, _) = work.tables, work.blocking
    job = launch.make_job(work.task, tables.add(work.details), tasks, work.scratch_bytes)
    address = tables.add(job)
    return Schedule(
        problem,
        f"cpu ({target.NAME})",
        algorithm,
        workers,
        tasks,
        workers * job.pitch,
        preparation,
        prepare,
        threads.launcher(job, address, workers),
        address,
        tables,
    )
