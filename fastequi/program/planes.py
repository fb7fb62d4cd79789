"""Turn a signal's or a volume's problem into one on planes, which is what kernels take."""

from dataclasses import replace
from typing import Any

from ..kernels.rules.axes import Axes
from ..problem.arrays import Depth, View
from ..problem.convolution import Problem
from ..problem.geometry import Slide, axes, pointwise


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
    x = through_depth(problem.x, problem.slides[0], problem.x.shape.channels // problem.groups)
    out = depths(problem.out, range(problem.slides[0].outputs))
    return with_planes(problem, x, out, shares_kernel=False)


def with_planes(problem: Problem, x: View, out: View, **changes: Any) -> Problem:
    """A volume's problem without its first axis."""
    return _with(problem, x=x, out=out, slides=problem.slides[1:], **changes)


def through_depth(volumes: View, slide: Slide, group: int) -> View:
    """The windows along the first axis as images, where groups have so many channels."""
    (images, channels, _, *plane), (apart, across, deep, *steps) = volumes.shape, volumes.strides
    return View(
        shape=Axes(images * slide.outputs, channels * slide.taps, *plane),
        strides=Axes(deep * slide.stride, across, *steps),
        dtype=volumes.dtype,
        depth=Depth(slide, deep, group if slide.taps > 1 else 1, apart),
    )


def depths(volume: View, planes: range) -> View:
    """Some planes of at most one volume, as images. The first is at the view's start."""
    (images, channels, _, *plane), (_, across, deep, *steps) = volume.shape, volume.strides
    shape = Axes(images * len(planes), channels, *plane)
    return View(shape, Axes(deep * planes.step, across, *steps), volume.dtype)
