"""The public calls on Dask arrays: each is checked as a whole, and then made on every block.

Dask is imported only once one of its arrays has been seen.
"""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from ..interop.arrays import NUMPY, as_array
from ..problem import geometry
from ..problem.arrays import Array, Spec
from ..problem.convolution import Problem
from ..problem.meaning import is_chunked, refuse_meaning
from ..problem.options import Options
from ..program import toolkit
from ..program.convolution import convolution
from ..program.missing import check_signs
from ..program.steps import Call, Program
from .calls import Arrays, Describe, Operation
from .polyphase import strongest
from .recall import remembered

if TYPE_CHECKING:
    from ..interop.chunked import Block

_on_block = remembered(Operation)


def _chunked() -> Any:
    from ..interop import chunked

    return chunked


def _described(whole: Operation, x: Any, weights: Arrays, *rest: Any) -> Program:
    specs = tuple(Spec(weight.shape, weight.dtype) for weight in weights)
    return whole.program(Call((_chunked().describe_input(x, *rest),), specs))


def _copies(weights: Arrays) -> tuple[Array, ...]:
    """The caller may change its own before the result is computed."""
    return tuple(array.copy() for array in map(as_array, ("weight", "bias"), weights))


def convolve(whole: Operation, x: Any, weights: Arrays, *rest: Any) -> Any:
    weights = _copies(weights)
    problem = _described(whole, x, weights, *rest).problem
    if problem.options.nan_policy == "omit":
        check_signs(weights[0], problem.options.rank)
    if len(problem.out_shape) > x.ndim:
        x = x[..., None] if geometry.has_channels_last(problem.options.layout) else x[None]
    inputs, outputs = (array.shape.channels // problem.groups for array in (problem.x, problem.out))
    return _chunked().map_windows(
        functools.partial(_convolve_block, weights, outputs, problem.options),
        x,
        problem.slides,
        problem.options.layout,
        problem.out.dtype,
        inputs,
        outputs,
        f"conv{len(problem.slides)}d",
    )


def _convolution(call: Call, rank: int, *arguments: Any) -> Program:
    return convolution(call, *arguments, rank=rank)


def _convolve_block(weights: Arrays, outputs: int, options: Options, x: Any, block: "Block") -> Any:
    channels = slice(block.groups.start * outputs, block.groups.stop * outputs)
    ndims = options.rank + 2, 1  # of a weight and a bias that differ by channel
    weights = tuple(a[channels] if a.ndim == n else a for a, n in zip(weights, ndims, strict=False))
    options = options._replace(padding=block.padding, groups=len(block.groups), layout=block.layout)
    return _on_block(_convolution, options.rank, *options.arguments().values()).call((x, *weights))


def windows(whole: Operation, x: Any, weights: Arrays, *_: Any) -> Any:
    """A pool, or a translation, which is padding on one side and cropping on the other."""
    ((name, problem, _, _),) = _described(whole, x, weights).steps
    slides = list(problem.slides)
    for axis, step in enumerate(weights[0].tolist() if weights else ()):
        size = slides[axis].size
        step = (step + size // 2) % size - size // 2 if slides[axis].mode == "circular" else step
        slides[axis] = slides[axis]._replace(before=step, after=-step)
    no_shift = tuple(map(np.zeros_like, weights))
    function = functools.partial(_window_block, name, no_shift, problem.options)
    return _chunked().map_windows(
        function, x, tuple(slides), problem.options.layout, problem.out.dtype, name=name
    )


def _window_block(name: str, weights: Arrays, options: Options, x: Any, block: "Block") -> Any:
    options = options._replace(padding=block.padding, layout=block.layout)
    window = tuple(slide.taps for slide in block.slides)
    return _on_block(toolkit.windows, name, window, options).call((x, *weights))


def whole_planes(whole: Operation, x: Any, weights: Arrays, *_: Any) -> Any:
    ((name, problem, _, _),) = _described(whole, x, weights).steps
    from .lazy_planes import reduced

    return reduced(name, problem, x)


def locally_connected(whole: Operation, x: Any, weights: Arrays, *_: Any) -> Any:
    """Each task takes whole samples, which are smaller than the weights."""
    problem = _described(whole, x, weights).problem
    planar = *whole.options[:-2], "NCHW", problem.options.device
    return _by_samples(
        functools.partial(_samples_block, whole.describe, planar, _copies(weights)), problem, x
    )


def resample(whole: Operation, x: Any, phase: Any) -> tuple[Any, Any]:
    """Polyphase sampling, and its (N, 2) phases. Without any, it keeps the strongest grids."""
    is_chosen = phase is None and whole.describe is toolkit.downsampling
    phase = (
        np.zeros(2, int) if is_chosen else phase if is_chunked(phase) else as_array("phase", phase)
    )
    refuse_meaning("phase", phase)
    problem = _described(whole, x, (phase,)).problem
    images, planar = (
        problem.x.shape.images,
        (problem.options.stride, "NCHW", problem.options.device),
    )
    if is_chosen:
        choose, shape = functools.partial(_strongest_block, planar), (images, 1, 1, 2)
        phase = _chunked().map_samples(choose, x, problem.options.layout, shape, np.int64)[:, 0, 0]
    elif not is_chunked(phase):  # whose values are checked when they are made
        phase = toolkit.checked_phases(images, problem.options.stride, phase)
    phase = _chunked().dask.array.broadcast_to(phase, (images, 2))
    return _by_samples(
        functools.partial(_samples_block, whole.describe, planar, ()), problem, x, phase
    ), phase


def _strongest_block(options: Any, x: Any) -> Array:
    return strongest(as_array("x", x), NUMPY, *options)[:, None, None]


def _samples_block(describe: Describe, options: Any, weights: Arrays, x: Any, *rows: Array) -> Any:
    weights += tuple(array[:, 0, 0] for array in rows)
    return _on_block(describe, *options).call((as_array("x", x), *weights))


def _by_samples(function: Any, problem: Problem, x: Any, *each: Any) -> Any:
    """`chunked.map_samples`, with the result on the caller's axes."""
    layout, rank = problem.options.layout, len(problem.out_shape)
    y = _chunked().map_samples(function, x, layout, problem.out.shape, problem.out.dtype, *each)
    order = geometry.arrangement(rank, layout).order
    return y[(0,) * (4 - rank)].transpose([axis - (4 - rank) for axis in order])
