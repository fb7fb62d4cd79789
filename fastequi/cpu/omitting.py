"""Plan `nan_policy="omit"`: any algorithm makes both sums of a block, while it is in cache."""

import functools
from collections.abc import Callable
from typing import Any

from ..kernels.cpu.conv.omit import Half, Omitting, omitting
from ..kernels.cpu.engine.blocks import Grid
from ..kernels.cpu.engine.launch import MEMO_BYTES
from ..kernels.cpu.engine.records import Tables
from ..kernels.cpu.engine.target import LINE_BYTES
from ..kernels.rules.axes import Axes
from ..kernels.rules.structure import PLAIN
from ..problem.arrays import View
from ..problem.convolution import Problem
from ..problem.geometry import round_up
from ..program import missing
from ..program.schedule import Choice
from ..program.steps import Operand, Prepared, Step
from .engine import jobs, staging


def _is_shared(problem: Problem) -> bool:
    is_one_kernel = problem.shares_kernel and not problem.bias_per_channel
    return is_one_kernel or bool(problem.structure and problem.structure.is_shared)


def _sums(problem: Problem, shape: Axes) -> View:
    """The result as the two halves see it, if a part of this shape is kept in scratch."""
    dtype = problem.types.precision
    if problem.out.is_interleaved and _is_shared(problem):
        strides = staging.interleaved_strides(shape, dtype.itemsize, tight=True)
        strides = strides._replace(images=round_up(strides.images, LINE_BYTES))
    else:
        strides = staging.planar_strides(shape, dtype.itemsize, LINE_BYTES)
    return View(problem.out.shape, strides, dtype)


def launch(
    step: Step,
    available: int,
    propose: Callable[[Problem, int], Choice],
    packed: Callable[..., Operand],
) -> jobs.Launch:
    """`packed(step, schedule)` is the operand that takes the place of a step's weights."""
    problem, tables, (x, *weights, out) = step.problem, Tables(), step.operands
    # Its padding is not zeros, so an algorithm that takes it takes the values too.
    _, validity = missing.halves(problem, _sums(problem, problem.out.shape))
    choice = propose(validity, available)
    for proposal in choice.proposals:
        proposal.compile()
    blocking, dtype = choice.best.blocking, problem.types.precision
    whole, (down, across) = choice.best.whole, choice.best.phases
    block = blocking.block._replace(
        rows=min(blocking.block.rows * down, whole.rows),
        columns=min(blocking.block.columns * across, whole.columns),
    )
    sums = _sums(problem, Axes(block.images, block.groups * block.outputs, *block[3:]))

    halves, operands, end = [], [], LINE_BYTES
    for half in missing.halves(problem, sums):
        planner: Any = type(choice.best)(half, available)
        planner.blocking = blocking
        schedule = planner.schedule()
        work, at = schedule.work, end + MEMO_BYTES
        sums_at = at + round_up(work.scratch_bytes, LINE_BYTES)
        end = sums_at + block.images * sums.strides.images
        tables.keep(work.tables)
        halves.append(Half(work.task, tables.add(work.details), at, sums_at))
        operands.append(packed(Step("convolution", half, (x, weights[0], out)), schedule))

    kinds = problem.structure.kinds if problem.structure and problem.structure.is_binding else b""
    details = Omitting(
        grid=Grid(whole, block),
        phases=down * across,
        values=halves[0],
        validity=halves[1],
        sums=sums.strides,
        is_shared=_is_shared(problem),
        is_done=tables.add([kind == PLAIN for kind in kinds]) if PLAIN in kinds else 0,
        finishing=staging.finishing(tables, problem, sums.strides, dtype),
    )
    make = functools.partial(missing.totals, problem)
    key = "totals", dtype, problem.out.shape.channels
    totals = Operand(Prepared(key, tuple(each.buffer for each in weights), make))
    both = blocking._replace(tasks=blocking.tasks // (down * across), cycles=2 * blocking.cycles)
    notes = {"algorithm": f"{schedule.algorithm}, for the values and for their validity"}
    work = jobs.Work(omitting(dtype.itemsize), details, tables, both, end)
    return jobs.Launch(work, (x, *operands, totals, out), notes | choice.notes())
