"""What the plans of the toolkit's operations share."""

import dataclasses

import numpy as np

from ...kernels.cpu.engine.blocks import Extent
from ...kernels.rules.axes import Axes
from ...problem.arrays import View
from ...problem.convolution import Problem
from ...problem.dtypes import DType, format_of
from ...problem.geometry import Slide
from ...program.steps import Step
from ..engine import jobs
from ..engine.blocking import Blocking
from ..engine.jobs import Planned, Planner


def whole_of(shape: Axes) -> Extent:
    return Extent(1, *shape)


def repeated(one: Blocking, times: int, available: int) -> Blocking:
    """The blocking of a job that is `times` jobs like `one`."""
    cycles = one.cycles * one.threads * times
    return jobs.spread(one.tasks * times, cycles, available)._replace(block=one.block)


def by_parts(planner: Planner) -> Planner:
    """Extend a planner to complex arrays, whose real and imaginary parts it treats apart."""

    def plan(step: Step, available: int) -> Planned:
        problem, (x, *others, out) = step.problem, step.operands
        if problem.x.dtype.kind != "c":
            yield from planner(step, available)
            return
        imaginary = (
            x.at(problem.x.dtype.itemsize // 2),
            *others,
            out.at(problem.out.dtype.itemsize // 2),
        )
        for part, operands in (("real", step.operands), ("imag", imaginary)):
            yield from planner(Step(step.operation, _part_of(problem, part), operands), available)

    return plan


def as_real(planner: Planner) -> Planner:
    """`by_parts`, but in one job where the parts can pass for neighbouring channels."""

    def plan(step: Step, available: int) -> Planned:
        paired = _paired(step.problem) if step.problem.x.dtype.kind == "c" else None
        return by_parts(planner)(step._replace(problem=paired or step.problem), available)

    return plan


def _paired(problem: Problem) -> Problem | None:
    """Each channel as two, or else as an image of two channels."""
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
        for shape, strides, dtype in arrays
    )
    return dataclasses.replace(real, x=x, out=out)


def _part_of(problem: Problem, part: str) -> Problem:
    def halved(dtype: DType) -> DType:
        return np.dtype(format_of(dtype))

    def filled(slide: Slide) -> Slide:
        return slide._replace(fill=getattr(slide.fill, part))

    result = halved(problem.out.dtype)
    return dataclasses.replace(
        problem,
        x=problem.x._replace(dtype=halved(problem.x.dtype)),
        out=problem.out._replace(dtype=result),
        slides=tuple(map(filled, problem.slides)),
        types=problem.types._replace(reads_complex=False, rounded=result, result=result),
    )
