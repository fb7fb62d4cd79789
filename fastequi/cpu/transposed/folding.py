"""Plan a "fold" step, which adds the margins of a transposed convolution to its image."""

import math
from collections.abc import Iterator

from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.transposed import fold as kernel
from ...problem.geometry import ceil_div, round_up
from ...program.steps import Step
from ..costs import Counts
from ..engine import jobs

_TASK_CELLS = 8192


def fold(step: Step, available: int) -> Iterator[jobs.Launch]:
    tables, additions, (images, channels, _, _) = Tables(), step.details, step.problem.out.shape
    cells = sum(addition.cells for addition in additions)
    planes = round_up(ceil_div(_TASK_CELLS, cells), 16 if channels > 16 else 1)
    whole, block = (
        Extent(1, images, channels, 1, 1),
        Extent(1, ceil_div(planes, channels), planes, 1, 1),
    )
    details = kernel.Folding(Grid(whole, block), tables.add(additions), len(additions))
    tasks = math.prod(map(ceil_div, whole, block))
    blocking = jobs.spread(tasks, Counts(single_values=images * channels * cells).cycles, available)
    task = kernel.fold(step.problem.types.precision.itemsize)
    yield jobs.Launch(jobs.Work(task, details, tables, blocking), step.operands)
