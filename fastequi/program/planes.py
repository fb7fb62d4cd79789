"""Turn a signal's or a volume's problem into one on planes, which is what kernels take."""

from dataclasses import replace
from typing import Any

from ..kernels.rules.axes import Axes
from ..problem.arrays import Depth, View
from ..problem.convolution import Problem
from ..problem.geometry import axes, pointwise


def on_planes(problem: Problem) -> Problem:
    """A volume must be alone in its batch. `weights.as_applied` turns the weight to match."""
    rank = len(problem.slides)
    return problem if rank == 2 else _of_signals(problem) if rank == 1 else _of_volume(problem)


def _with(problem: Problem, **changes: Any) -> Problem:
    slides = changes["slides"]
    options = problem.options._replace(
        stride=tuple(slide.stride for slide in slides),
        dilation=tuple(slide.dilation for slide in slides),
    )
    return replace(problem, options=options, **changes)


def _of_signals(problem: Problem) -> Problem:
    """The signals of a batch become rows, and so do planar channels under one kernel."""
    x = problem.x
    is_alike = problem.shares_kernel and not problem.bias_per_channel and not x.is_interleaved
    axis = 1 if is_alike and x.shape.images == 1 else 0 if x.shape.images else None

    def with_rows(array: View) -> View:
        *shape, length = array.shape
        *strides, step = array.strides
        rows, pitch = (1, length * step) if axis is None else (shape[axis], strides[axis])
        if axis is not None:
            shape[axis] = 1
        return View(axes([*shape, rows, length]), axes([*strides, pitch, step]), array.dtype)

    x, out = with_rows(x), with_rows(problem.out)
    slides = pointwise(x.shape.rows), *problem.slides
    return _with(problem, x=x, out=out, slides=slides, groups=1 if axis == 1 else problem.groups)


def _of_volume(problem: Problem) -> Problem:
    """Each depth of the output is an image, and the window's depths are further channels."""
    (slide, *slides), x, out = problem.slides, problem.x, problem.out
    (images, channels, _, *plane), (_, across, deep, *steps) = x.shape, x.strides
    x = View(
        shape=Axes(images * slide.outputs, channels * slide.taps, *plane),
        strides=Axes(deep * slide.stride, across, *steps),
        dtype=x.dtype,
        depth=Depth(slide, deep, channels // problem.groups),
    )
    shape, strides = (axes([each[2], each[1], *each[3:]]) for each in (out.shape, out.strides))
    out = View(shape._replace(images=x.shape.images), strides, out.dtype)
    return _with(problem, x=x, out=out, slides=tuple(slides), shares_kernel=False)
