"""Plan a locally connected layer."""

import math
from typing import Any

from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.toolkit import local
from ...kernels.cpu.toolkit.move import Stride
from ...kernels.rules.axes import Axes
from ...kernels.rules.local import filter_of
from ...problem.geometry import Arrangement, ceil_div, round_up
from ...program.steps import Step
from ..costs import Counts
from ..engine import jobs, staging
from .blocks import channel_blocks

_IMAGES_LAST = Arrangement((2, 3, 1, 0), rank=2)


def locally_connected(step: Step, available: int) -> jobs.Planned:
    problem, tables = step.problem, Tables()
    slides, types, sum_type = problem.slides, problem.types, problem.sum_type
    size, lanes = sum_type.itemsize, target.lanes(sum_type.itemsize)

    def layout(block: Axes) -> tuple[Any, Axes]:
        """The lines, and the shape of the staged input."""
        lines = tuple(map(staging.dense_line, slides, block[2:]))
        return lines, Axes(block.images, problem.inputs, *(line.cells for line in lines))

    def count(counts: Counts, block: Axes) -> int:
        pixels = ceil_div(block.images, lanes) * block.rows * block.columns
        values = math.prod(layout(block)[1]) + math.prod(block)  # staged, and finished
        counts.multiply_adds = pixels * round_up(problem.outputs, local.CHAINS) * problem.taps
        counts.single_values = values
        return values * size

    whole = problem.out.shape._replace(channels=problem.outputs)
    grain = Axes(lanes, problem.outputs, 1, 1)
    grid, blocking = channel_blocks(whole, grain, count, available, images=lanes)
    lines, inputs = layout(block := Axes(*grid.block[1:]))
    staged, sums = (_IMAGES_LAST.contiguous_strides(shape, size) for shape in (inputs, block))
    staged_bytes, sums_bytes = (math.prod(shape) * size for shape in (inputs, block))
    details = local.LocalJob(
        grid=grid,
        shape=filter_of(
            problem.inputs, problem.rows.taps, problem.columns.taps, problem.is_compensated
        ),
        stride=Stride(*problem.options.stride),
        staging=staging.staging(tables, problem.x, slides, lines, staged, types, sum_type),
        staged=staged,
        sums_at=staged_bytes,
        sums=sums,
        finishing=staging.finishing(tables, problem, sums, sum_type),
    )
    task = local.locally_connected(types.precision.itemsize, size)
    work = jobs.Work(task, details, tables, blocking, staged_bytes + sums_bytes)
    yield jobs.Launch(work, step.operands)
