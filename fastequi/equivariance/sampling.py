"""Translation and polyphase sampling, which move values and change none."""

import functools
import math
from typing import Any

import numpy as np

from .. import dtypes, geometry
from ..arrays import NUMPY, Array, DeviceArray, Origin, accept, as_array, is_chunked, on_cpu
from ..options import ModeLike, Options, Pair, PairLike, pair, parse_options
from ..problem import Problem
from . import operations, phases
from .operations import Input, Operation, apply, plan, run

_FARTHEST = 2**40


def translate(
    x: Any,
    shift: PairLike,
    padding_mode: ModeLike = "circular",
    *,
    fill: complex = 0,
    layout: str | None = None,
    device: str | None = None,
) -> Any:
    """`y[i, j] = x[i - shift[0], j - shift[1]]`, in the type of `x`.

    `padding_mode` and `fill` say what lies beyond the edges, as in `conv2d`.
    """
    steps = np.array(parse_shift(shift), np.int64)
    return apply(_translation, x, padding_mode, fill, layout, device, weights=steps)


def parse_shift(shift: Any) -> Pair:
    if type(shift) is tuple and len(shift) == 2:
        down, right = shift
        if type(down) is type(right) is int and abs(down) + abs(right) <= _FARTHEST:
            return shift  # the usual case, in a tenth of the time
    return pair("shift", shift, -_FARTHEST)


def _translation(x: Input, mode: Any, fill: Any, layout: Any, device: Any) -> Operation:
    """The shift is no part of the plan, and takes the place of weights."""
    options = parse_options(1, 0, padding_mode=mode, fill=fill, layout=layout, device=device)
    options = operations.with_exact_fill(options, fill, x.spec.dtype)
    return Operation("translate", operations.selecting(x, (1, 1), options))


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
    schedule = plan(_downsampling, x, origin, stride, layout, device)
    problem = schedule.problem
    chosen = _strongest(x, origin, problem.options) if phase is None else _checked(phase, problem)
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


def _strongest(x: Any, origin: Origin, options: Options) -> Array:
    arranged, stride = geometry.arrangement(len(x.shape), options.layout), options.stride
    images, channels, rows, columns = arranged.spread(x.shape, 1)
    rms = np.empty((images, math.prod(stride), channels), complex if x.dtype.kind == "c" else float)
    for index, (row, column) in enumerate(np.ndindex(stride)):
        cells: Any = (
            slice(None),
            slice(None),
            slice(row, None, stride[0]),
            slice(column, None, stride[1]),
        )
        grid = _sliced(x, arranged.pick(cells))
        arguments = options.layout or "NCHW", options.device, "global rms"
        rms[:, index] = on_cpu(
            run(plan(operations.whole_planes, grid, origin, *arguments), grid, origin)
        )

    def image(n: int) -> Array:
        cells: Any = [slice(n, n + 1)] + [slice(None)] * 3
        sample = on_cpu(_sliced(x, arranged.pick(cells)))
        return sample.transpose(np.argsort(arranged.order)).reshape(channels, rows, columns)

    return phases.choose(rms, stride, image)


def _sliced(x: Any, slices: Any) -> Any:
    """A view, on either device."""
    if type(x) is not DeviceArray:
        return x[slices]
    cells = [range(size)[chosen] for size, chosen in zip(x.shape, slices, strict=True)]
    address = x.address + sum(c.start * step for c, step in zip(cells, x.strides, strict=True))
    strides = tuple(c.step * step for c, step in zip(cells, x.strides, strict=True))
    return DeviceArray(
        address, tuple(map(len, cells)), x.dtype, strides, x.device, x.stream, x.owner
    )


def _strongest_in_block(problem: Problem, x: Any) -> Array:
    return _strongest(np.asarray(x), NUMPY, problem.options._replace(layout="NCHW"))[:, None, None]


def _block(describer: Any, problem: Problem, x: Any, phase: Array) -> Any:
    """A polyphase step on whole samples of a Dask array."""
    x, options = np.asarray(x), problem.options
    schedule = plan(describer, x, NUMPY, options.stride, "NCHW", options.device)
    return run(schedule, x, NUMPY, _checked(phase[:, 0, 0], schedule.problem))


def _checked_lazily(phase: Any, problem: Problem) -> Any:
    """The values of a Dask array are checked when they are made."""
    if not is_chunked(phase):
        return _checked(phase, problem)
    _checked(np.zeros(phase.shape, phase.dtype), problem)
    return phase


def _checked(phase: Any, problem: Problem) -> Array:
    """A fresh, contiguous (images, 2) array of the phases."""
    given, images, stride = as_array("phase", phase), problem.x.shape.images, problem.options.stride
    if dtypes.kind(given.dtype) not in "iu":
        raise TypeError(f"phase must hold integers, got {given.dtype}")
    if given.shape not in ((2,), (images, 2)):
        raise ValueError(
            f"phase must have shape ({images}, 2), a pair for each sample, or be one pair; "
            f"got shape {given.shape}"
        )
    outside = ((given < 0) | (given >= stride)).reshape(-1, 2).any(1)
    if outside.any():
        wrong = given.reshape(-1, 2)[outside.argmax()].tolist()
        raise ValueError(f"phase must be at least 0 and below the stride {stride}, got {wrong}")
    return np.full((images, 2), given, np.int64)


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
    schedule = plan(_upsampling, y, origin, stride, layout, device)
    return origin.wrap(run(schedule, y, origin, _checked(phase, schedule.problem)))


def _upsampling(y: Input, stride: Any, layout: Any, device: Any) -> Operation:
    options = parse_options(stride, layout=layout, device=device)
    problem = operations.selecting(y, (1, 1), options)
    images, channels, height, width = problem.x.shape
    fine = images, channels, height * options.stride[0], width * options.stride[1]
    shape = geometry.arrangement(len(y.spec.shape), options.layout).pick(fine)
    return Operation("upsample", operations.with_result(problem, y, shape, problem.out.dtype))
