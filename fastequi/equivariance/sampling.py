"""Translation and polyphase sampling, which move values and change none."""

from typing import Any

import numpy as np

from .. import dtypes, geometry
from ..arrays import NUMPY, Array, accept, as_array
from ..options import ModeLike, Pair, PairLike, pair, parse_options
from ..problem import Problem
from . import operations, phases
from .operations import Input, Operation, apply, plan, run
from .pooling import without_pixels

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
    return apply(padded, x, 0, padding_mode, fill, layout, device, weights=steps)


def parse_shift(shift: Any) -> Pair:
    if type(shift) is tuple and len(shift) == 2:
        down, right = shift
        if type(down) is type(right) is int and abs(down) + abs(right) <= _FARTHEST:
            return shift  # the usual case, in a tenth of the time
    return pair("shift", shift, -_FARTHEST)


def padded(x: Input, padding: Any, mode: Any, fill: Any, layout: Any, device: Any) -> Operation:
    """Pad `x`, and move it by the shift that takes the place of weights."""
    options = parse_options(1, padding, padding_mode=mode, fill=fill, layout=layout, device=device)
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
    x, origin = accept("x", x)
    schedule = plan(_downsampling, x, origin, stride, layout, device)
    problem = schedule.problem
    chosen = _strongest(x, problem) if phase is None else _checked(phase, problem)
    return origin.wrap(run(schedule, x, origin, chosen)), origin.wrap(chosen)


def _downsampling(x: Input, stride: Any, layout: Any, device: Any) -> Operation:
    options = parse_options(stride, layout=layout, device=device)
    height, width = operations.image_size(x, options)
    if height % options.stride[0] or width % options.stride[1]:
        raise ValueError(
            f"stride {options.stride} must divide the size of x, {height}x{width}, or its grids "
            "would not turn into each other under a circular shift; crop or pad x"
        )
    return Operation("downsample", operations.selecting(x, (1, 1), options))


def _strongest(x: Any, problem: Problem) -> Array:
    options = problem.options
    arranged, (rows, columns) = geometry.arrangement(len(x.shape), options.layout), options.stride
    images, channels = problem.x.shape[:2]
    rms = np.empty((images, rows * columns, channels), complex if x.dtype.kind == "c" else float)
    for index, (row, column) in enumerate(np.ndindex(rows, columns)):
        cells = slice(None), slice(None), slice(row, None, rows), slice(column, None, columns)
        grid = x[arranged.pick(cells)]
        schedule = plan(_energy, grid, NUMPY, options.layout or "NCHW", options.device)
        rms[:, index] = run(schedule, grid, NUMPY)

    def image(n: int) -> Array:
        cells = x[n] if len(x.shape) == 4 else x
        return (
            np.moveaxis(np.atleast_3d(cells), -1, 0)
            if _channels_last(cells, options.layout)
            else cells
        )

    return phases.choose(rms, options.stride, image)


def _channels_last(image: Array, layout: str | None) -> bool:
    return image.ndim == 2 or layout == "NHWC"


def _energy(x: Input, layout: Any, device: Any) -> Operation:
    options = parse_options(layout=layout, device=device)
    problem = operations.averaging(x, operations.image_size(x, options), options)
    wide = np.result_type(problem.types.rounded if problem.types.is_complex else float, float)
    return Operation("global rms", without_pixels(problem, wide))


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
