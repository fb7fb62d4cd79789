"""Describe a toolkit call as a `Problem`, and run it on any kind of array.

Each operation slides a window over every channel apart, as `conv2d` does with a 2-D weight, so
`problem.describe` checks it and gives the same errors.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..cpu.engine import threads
from ..cpu.toolkit import local, moving, planes, pooling
from ..cpu.toolkit.channelwise import Planner
from ..cuda.work import named_gpu, on_host
from ..dispatch import execute, travelled
from ..interop.arrays import Origin, accept
from ..kernels.rules.axes import Axes
from ..problem import dtypes, geometry
from ..problem.arrays import (
    Array,
    Spec,
    View,
    check_allocation,
    check_out,
    view,
    with_channels_last,
)
from ..problem.convolution import Problem, describe
from ..problem.dtypes import FLOAT32, DType, Types
from ..problem.meaning import is_chunked
from ..problem.options import Options, Pair, parse_options
from ..program.schedule import Schedule
from .recall import CACHED_PLANS, remembered

_NO_WEIGHTS = np.zeros(2, np.int64)  # or a shift of nothing
_CPU_PLANNERS: dict[str, Planner] = {
    "max": pooling.windows,
    "average": pooling.windows,
    "global max": planes.whole_planes,
    "global average": planes.whole_planes,
    "global rms": planes.whole_planes,
    "translate": moving.translation,
    "downsample": moving.sampling,
    "upsample": moving.sampling,
    "clear phases": moving.clear_phases,
    "locally connected": local.locally_connected,
}


class Input(NamedTuple):
    spec: Spec
    channels_last: bool  # see `arrays.Origin`


class Operation(NamedTuple):
    name: str
    problem: Problem


Describer = Callable[..., Operation]  # of an `Input` and the call's own arguments


def image_size(x: Input, options: Options) -> Pair:
    return geometry.image_axes(x.spec.shape, options.layout)[1][2:]


def averaging(x: Input, window: Pair, options: Options) -> Problem:
    """A problem whose result follows the table of types, as for floating weights."""
    return describe(x.spec, Spec(window, FLOAT32), None, options, None, x.channels_last)


def selecting(x: Input, window: Pair, options: Options) -> Problem:
    """A problem whose results are values of `x` or the fill, and so keep their type."""
    problem, dtype = averaging(x, window, options), dtypes.native(x.spec.dtype)
    precision = problem.types.precision if dtypes.kind(dtype) in "fc" else dtype
    types = Types(precision, dtype.kind == "c", dtype, dtype)
    return with_result(dataclasses.replace(problem, types=types), x, problem.out_shape, dtype)


def with_result(problem: Problem, x: Input, shape: tuple[int, ...], dtype: DType) -> Problem:
    """`problem` with a result of another shape or type, on the same axes as `x`."""
    out = check_out(None, shape, dtype)
    if x.channels_last:
        out = with_channels_last(out)
    arranged = geometry.arrangement(len(shape), problem.options.layout)
    return dataclasses.replace(problem, out=view(out, arranged), out_shape=shape)


def whole_planes(x: Input, layout: Any, device: Any, name: str) -> Operation:
    """A reduction of each plane to one value."""
    options = parse_options(layout=layout, device=device)
    if name == "global max":
        problem = selecting(x, image_size(x, options), options)
        dtype = ordered(problem.out.dtype)
    else:
        problem = averaging(x, image_size(x, options), options)
        dtype = problem.out.dtype
    if name == "global rms":
        dtype = np.dtype(complex if dtype.kind == "c" else float)
    shape = Axes(*problem.x.shape[:2], 1, 1)
    strides = geometry.arrangement(4, "NCHW").contiguous_strides(shape, dtype.itemsize)
    out, kept = View(shape, strides, dtype), shape[4 - len(x.spec.shape) : 2]
    return Operation(name, dataclasses.replace(problem, out=out, out_shape=kept))


def ordered(dtype: DType) -> DType:
    if dtype.kind == "c":
        raise TypeError(f"x has type {dtype}, whose values have no largest; pool abs(x) or x.real")
    return dtype


def lowest(dtype: DType) -> float:
    """The value that never wins a maximum."""
    if dtypes.kind(dtype) in "iu":
        return np.iinfo(dtype).min
    return 0 if dtype.kind == "b" else -math.inf


def with_exact_fill(options: Options, fill: Any, dtype: DType) -> Options:
    """Check that a result of this type can hold `fill`, and keep all of an integer's digits."""
    kind = dtypes.kind(dtypes.check("x", dtype))
    if isinstance(options.fill, complex) and kind != "c":
        raise TypeError(f"fill={fill!r} is complex, but the result keeps x's type, {dtype}")
    if kind in "fc":
        return options
    largest = 1 if kind == "b" else np.iinfo(dtype).max
    if not (float(fill).is_integer() and lowest(dtype) <= int(fill) <= largest):
        raise ValueError(
            f"fill must be a whole number from {lowest(dtype)} to {largest}, since the result "
            f"keeps x's type, {dtype}; got {fill!r}"
        )
    return options._replace(fill=int(fill))


def apply(describer: Describer, x: Any, *arguments: Any, weights: Any = _NO_WEIGHTS) -> Any:
    """Run `describer(x, *arguments)` on the caller's array, and return the same kind."""
    if type(x) is np.ndarray:  # `plan` and `run` written out, which saves a sixth of a small call
        key = x.shape, x.dtype, x.strides, False, threads.count, None
        schedule = _recall_plan(describer, key, *arguments)
        if not schedule.on_gpu:
            out = np.empty(schedule.problem.out_shape, schedule.problem.out.dtype)
            schedule.run(x, weights, out)
            return out
    elif is_chunked(x):
        from . import lazy

        return lazy.apply(describer, x, arguments, weights)
    x, origin = accept("x", x)
    return origin.wrap(run(plan(describer, x, origin, arguments), x, origin, weights))


def plan(describer: Describer, x: Any, origin: Origin, arguments: tuple[Any, ...]) -> Schedule:
    key = x.shape, x.dtype, x.strides, origin.channels_last, threads.count, origin.device
    return _recall_plan(describer, key, *arguments)


def run(schedule: Schedule, x: Any, origin: Origin, weights: Any = _NO_WEIGHTS) -> Any:
    problem = schedule.problem
    out = origin.empty(problem.out_shape, problem.out.dtype)
    if origin.device is None and not schedule.on_gpu:
        schedule.run(x, weights, out)
    else:
        execute(schedule, x, weights, out, origin)
    return out


def placed(array: Array, origin: Origin) -> Any:
    """A NumPy array as the caller's kind, on the caller's device."""
    if origin.device is None:
        return origin.wrap(array)
    out = origin.empty(array.shape, array.dtype)
    on_host(origin, lambda host: np.copyto(host, array), out)
    return origin.wrap(out)


def _plan(describer: Describer, key: Any, *arguments: Any) -> Schedule:
    return _dispatch(describer(Input(Spec(*key[:3]), key[3]), *arguments), *key[4:])


_recall_plan = remembered(_plan, trusted=2)


@lru_cache(CACHED_PLANS)
def _dispatch(operation: Operation, thread_count: int, home: int | None) -> Schedule:
    """`home` is the GPU that holds x. "auto" stays there: no copy would be repaid."""
    name, problem = operation
    gpu = named_gpu(problem.options.device, home)
    if home is None:
        check_allocation(problem.out_shape, problem.out.dtype)
    if (gpu is None) != (home is None):
        problem = travelled(problem)
    if gpu is None:
        return _CPU_PLANNERS[name](name, problem, thread_count)
    from ..cuda import toolkit

    return toolkit.schedule(name, problem, gpu)
