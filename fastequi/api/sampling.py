"""Polyphase sampling, which moves values and changes none."""

import functools
from typing import Any

import numpy as np

from ..interop.arrays import NUMPY, accept, as_array
from ..problem import geometry
from ..problem.arrays import Array
from ..problem.convolution import Problem
from ..problem.meaning import is_chunked, refuse_meaning
from ..problem.options import PairLike, parse_options
from . import operations, polyphase
from .operations import Input, Operation, plan, run


def polyphase_downsample2d(
    x: Any,
    stride: PairLike = 2,
    phase: Any = None,
    *,
    layout: str | None = None,
    device: str | None = None,
) -> tuple[Any, Any]:
    """Keep, for each sample, the grid `x[p::s, q::s]` of largest L2 norm over all channels.

    Any circular shift of `x` then gives a circular shift of the result (Chaman and Dokmanic 2021).

    Args:
        stride: an integer or a pair, which must divide the size of `x`.
        phase: the grids to keep instead: (N, 2) integers, or one pair for every sample.

    Returns:
        The samples, and their (N, 2) phases. An input with no batch axis has N = 1.
    """
    if is_chunked(x):
        from . import lazy

        problem = lazy.described(_downsampling, x, stride, layout, device).problem
        if phase is None:
            phase = lazy.strongest(functools.partial(_strongest_in_block, problem), problem, x)
        phase = _checked_lazily(phase, problem)
        return lazy.resample(functools.partial(_block, _downsampling, problem), problem, x, phase)
    x, origin = accept("x", x)
    schedule = plan(_downsampling, x, origin, (stride, layout, device))
    problem = schedule.problem
    chosen = polyphase.strongest(x, origin, schedule) if phase is None else _checked(phase, problem)
    return origin.wrap(run(schedule, x, origin, chosen)), operations.placed(chosen, origin)


def _downsampling(x: Input, stride: Any, layout: Any, device: Any) -> Operation:
    options = parse_options(stride, layout=layout, device=device)
    height, width = operations.image_size(x, options)
    if height % options.stride[0] or width % options.stride[1]:
        raise ValueError(
            f"stride {options.stride} must divide the size of x, {height}x{width}, or its grids "
            "would not turn into each other under a circular shift; crop or pad x"
        )
    return Operation("downsample", operations.selecting(x, (1, 1), options))


def _strongest_in_block(problem: Problem, x: Any) -> Array:
    x, options = as_array("x", x), problem.options
    schedule = plan(_downsampling, x, NUMPY, (options.stride, "NCHW", options.device))
    return polyphase.strongest(x, NUMPY, schedule)[:, None, None]


def _block(describer: Any, problem: Problem, x: Any, phase: Array) -> Any:
    """A polyphase step on whole samples of a Dask array."""
    x, options = as_array("x", x), problem.options
    schedule = plan(describer, x, NUMPY, (options.stride, "NCHW", options.device))
    return run(schedule, x, NUMPY, _checked(phase[:, 0, 0], schedule.problem))


def _checked_lazily(phase: Any, problem: Problem) -> Any:
    """The values of a Dask array are checked when they are made."""
    if not is_chunked(phase):
        return _checked(phase, problem)
    refuse_meaning("phase", phase)
    _checked(np.zeros(phase.shape, phase.dtype), problem)
    return phase


def _checked(phase: Any, problem: Problem) -> Array:
    """A fresh, contiguous (images, 2) array of the phases."""
    given = phase if type(phase) is np.ndarray else as_array("phase", phase)
    images, stride = problem.x.shape.images, problem.options.stride
    if given.dtype.kind not in "iu":
        raise TypeError(f"phase must hold integers, got {given.dtype}")
    if given.shape != (images, 2) and given.shape != (2,):
        raise ValueError(
            f"phase must have shape ({images}, 2), a pair for each sample, or be one pair; "
            f"got shape {given.shape}"
        )
    pairs = given if given.ndim == 2 else given[None]
    for row, column in pairs.tolist():  # for a usual batch, far quicker than NumPy
        if not (0 <= row < stride[0] and 0 <= column < stride[1]):
            raise ValueError(
                f"phase must be at least 0 and below the stride {stride}, got {[row, column]}"
            )
    return (pairs if pairs is given else pairs.repeat(images, 0)).astype(np.int64, "C")


def polyphase_upsample2d(
    y: Any,
    phase: Any,
    stride: PairLike = 2,
    *,
    layout: str | None = None,
    device: str | None = None,
) -> Any:
    """Put `y` back on the grid that `polyphase_downsample2d` took it from, with zeros between."""
    if is_chunked(y):
        from . import lazy

        problem = lazy.described(_upsampling, y, stride, layout, device).problem
        step = functools.partial(_block, _upsampling, problem)
        return lazy.resample(step, problem, y, _checked_lazily(phase, problem))[0]
    y, origin = accept("y", y)
    schedule = plan(_upsampling, y, origin, (stride, layout, device))
    return origin.wrap(run(schedule, y, origin, _checked(phase, schedule.problem)))


def _upsampling(y: Input, stride: Any, layout: Any, device: Any) -> Operation:
    options = parse_options(stride, layout=layout, device=device)
    problem = operations.selecting(y, (1, 1), options)
    images, channels, height, width = problem.x.shape
    fine = images, channels, height * options.stride[0], width * options.stride[1]
    shape = geometry.arrangement(len(y.spec.shape), options.layout).pick(fine)
    return Operation("upsample", operations.with_result(problem, y, shape, problem.out.dtype))
