"""Plan a locally connected layer."""

import math
from typing import Any

from ...kernels.cpu.engine import target
from ...kernels.cpu.engine.blocks import Extent, Grid
from ...kernels.cpu.engine.finish import finish
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.stage import stage
from ...kernels.cpu.toolkit import local
from ...kernels.rules.axes import Axes
from ...kernels.rules.local import filter_of
from ...problem.geometry import ceil_div
from ...program.steps import Step
from ..engine import jobs, staging
from ..engine.blocking import Cost, choose_blocks
from .channelwise import repeated


def locally_connected(step: Step, available: int) -> jobs.Planned:
    problem = step.problem
    slides, types, sum_type = problem.slides, problem.types, problem.sum_type
    size, batch = sum_type.itemsize, problem.out.shape.images
    images = max(1, min(batch, target.lanes(size)))

    def layout(block: Extent) -> tuple[Any, Axes, Axes, int, int]:
        """The lines, the strides of the input and of the sums, and the bytes of each."""
        lines = (
            staging.dense_line(slides[0], block.rows),
            staging.dense_line(slides[1], block.columns),
        )
        shapes = (lines[0].cells, lines[1].cells, problem.inputs), (*block[3:], problem.outputs)
        cell = images * size
        staged, sums = (Axes(size, cell, w * c * cell, c * cell) for _, w, c in shapes)
        return lines, staged, sums, *(math.prod(shape) * cell for shape in shapes)  # type: ignore[return-value]

    def cost(block: Extent) -> Cost:
        scratch, pixels = sum(layout(block)[3:]), block.rows * block.columns
        return Cost(
            block.images * (pixels * max(problem.outputs, 8) * problem.taps + scratch / size),
            scratch,
        )

    # The search counts vectors of images, so that no block holds more than one.
    vectors, tables = ceil_div(batch, images), Tables()
    whole = Extent(1, 1, problem.outputs, *problem.out.shape[2:])
    one = choose_blocks(whole, Extent(1, 1, problem.outputs, 1, 1), cost, available)
    lines, staged, sums, staged_bytes, sums_bytes = layout(one.block)
    details = local.Local(
        Grid(whole._replace(images=batch), one.block._replace(images=images)),
        filter_of(problem.inputs, problem.rows.taps, problem.columns.taps),
        *problem.options.stride,
        stage(),
        staging.staging(tables, problem.x, slides, lines, staged, types, sum_type),
        staged,
        staged_bytes,
        sums,
        finish(),
        staging.finishing(tables, problem.out, sums, types, problem.options, sum_type),
    )
    task = local.locally_connected(types.precision.itemsize, size)
    blocking = repeated(one, vectors, available)
    work = jobs.Work(task, details, tables, blocking, staged_bytes + sums_bytes)
    yield jobs.Launch(work, step.operands)
