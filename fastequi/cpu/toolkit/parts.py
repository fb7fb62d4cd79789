"""Extend a planner to complex arrays, if it may treat their real and imaginary parts apart."""

from dataclasses import replace

import numpy as np

from ...kernels.rules.axes import Axes
from ...problem.arrays import View
from ...problem.convolution import Problem
from ...problem.dtypes import format_of
from ...program.steps import Step
from ..engine.jobs import Planned, StepPlanner


def by_parts(planner: StepPlanner) -> StepPlanner:
    """Plan a step for each part."""

    def plan(step: Step, available: int) -> Planned:
        problem, (x, *others, out) = step.problem, step.operands
        if problem.x.dtype.kind != "c":
            yield from planner(step, available)
            return
        x, out = x.at(problem.x.dtype.itemsize // 2), out.at(problem.out.dtype.itemsize // 2)
        for part, operands in (("real", step.operands), ("imag", (x, *others, out))):
            yield from planner(Step(step.operation, _part_of(problem, part), operands), available)

    return plan


def as_real(planner: StepPlanner) -> StepPlanner:
    """`by_parts`, but in one step where the parts can pass for neighbouring channels."""

    def plan(step: Step, available: int) -> Planned:
        paired = _paired(step.problem) if step.problem.x.dtype.kind == "c" else None
        return by_parts(planner)(step._replace(problem=paired or step.problem), available)

    return plan


def _paired(problem: Problem) -> Problem | None:
    """Each channel as two channels if they come last, or else as an image of two channels."""
    real = _part_of(problem, "real")
    arrays, (images, channels, _, _) = (real.x, real.out), real.x.shape
    if any(slide.fill.real != slide.fill.imag for slide in problem.slides):
        return None
    if all(array.strides.channels == 2 * array.dtype.itemsize for array in arrays):
        sides, outer = (images, 2 * channels), 0
    elif all(array.strides.images == channels * array.strides.channels for array in arrays):
        sides, outer = (images * channels, 2), 1
    else:
        return None
    x, out = (
        View(Axes(*sides, *shape[2:]), Axes(strides[outer], dtype.itemsize, *strides[2:]), dtype)
        for shape, strides, dtype, *_ in arrays
    )
    return replace(real, x=x, out=out)


def _part_of(problem: Problem, part: str) -> Problem:
    x, out = (a._replace(dtype=np.dtype(format_of(a.dtype))) for a in (problem.x, problem.out))
    slides = tuple(slide._replace(fill=getattr(slide.fill, part)) for slide in problem.slides)
    types = problem.types._replace(reads_complex=False, rounded=out.dtype, result=out.dtype)
    return replace(problem, x=x, out=out, slides=slides, types=types)
