"""The programs of the pools, translation, polyphase sampling and the locally connected layer.

Each slides a window over every channel apart, as `conv2d` does with a 2-D weight, so
`problem.describe` checks it and gives the same errors.
"""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..kernels.rules.axes import Axes
from ..problem import dtypes, geometry
from ..problem.arrays import Array, Spec, View, check_out, view
from ..problem.convolution import Problem, describe
from ..problem.dtypes import FLOAT32, DType, Types
from ..problem.options import Options, Pair, Sizes, pair, parse_options
from ..problem.weights import real_bias, real_weight
from .steps import Call, Operand, Prepared, Program, one_step


def pool(
    call: Call,
    operation: str,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    mode: Any,
    fill: Any,
    layout: Any,
    device: Any,
) -> Program:
    """The "max" or "average" of each window."""
    window = pair("kernel_size", kernel_size)
    options = parse_options(
        window if stride is None else stride,
        padding,
        padding_mode="zeros" if mode is None else mode,
        fill=fill,
        layout=layout,
        device=device,
    )
    if operation == "max":
        dtype = _ordered(call.inputs[0].dtype)
        options = _with_exact_fill(options, fill, dtype)
        if mode is None:
            options = options._replace(modes=("constant",) * 2, fill=_lowest(dtype))
    return windows(call, operation, window, options)


def windows(call: Call, operation: str, window: Pair, options: Options) -> Program:
    """A pool or a translation whose options are parsed."""
    describing = _averaging if operation == "average" else _selecting
    return one_step(operation, call, describing(call, window, options))


def global_pool(call: Call, operation: str, layout: Any, device: Any) -> Program:
    """The "global max", "global average" or "global rms" of each plane."""
    options = parse_options(layout=layout, device=device)
    describing = _selecting if operation == "global max" else _averaging
    problem = describing(call, _image_size(call, options), options)
    dtype = _ordered(problem.out.dtype) if operation == "global max" else problem.out.dtype
    if operation == "global rms":
        dtype = np.dtype(complex if dtype.kind == "c" else float)
    shape = Axes(*problem.x.shape[:2], 1, 1)
    strides = geometry.arrangement(4, "NCHW").contiguous_strides(shape, dtype.itemsize)
    out, kept = View(shape, strides, dtype), shape[4 - len(call.inputs[0].shape) : 2]
    return one_step(operation, call, replace(problem, out=out, out_shape=kept))


def mean_stage(call: Call, stage: int, area: int, layout: Any) -> Program:
    """One stage of a global average, where x is a piece of planes of this `area`.

    Its weight is the planes' states, which it updates.
    """
    program = global_pool(call, "global average", layout, None)
    step = program.steps[0]._replace(operation="stage of a mean", details=(stage, area))
    return program._replace(steps=[step])


def translation(call: Call, mode: Any, fill: Any, layout: Any, device: Any) -> Program:
    """Its weight is the shift, two int64 on the host, so that one program serves every shift."""
    options = parse_options(1, 0, padding_mode=mode, fill=fill, layout=layout, device=device)
    options = _with_exact_fill(options, fill, call.inputs[0].dtype)
    return windows(call, "translate", (1, 1), options)


def downsampling(call: Call, stride: Any, layout: Any, device: Any) -> Program:
    """Its weight is the phases."""
    options = parse_options(stride, layout=layout, device=device)
    return _sampling("downsample", call, on_grids(call, options))


def upsampling(call: Call, stride: Any, layout: Any, device: Any) -> Program:
    """Its weight is the phases."""
    options = parse_options(stride, layout=layout, device=device)
    problem = _selecting(call, (1, 1), options)
    images, channels, height, width = problem.x.shape
    fine = images, channels, height * options.stride[0], width * options.stride[1]
    shape = geometry.arrangement(len(problem.out_shape), options.layout).pick(fine)
    return _sampling("upsample", call, _with_result(problem, call, shape, problem.out.dtype))


def clear_phases(call: Call, stride: Any, layout: Any) -> Program:
    """The (images, 2) phases of the grids of largest norm, where one leads clearly."""
    options = parse_options(stride, layout=layout)
    on_grids(call, options)
    problem = _averaging(call, (1, 1), options)
    out, shape = problem.out._replace(dtype=np.dtype(np.int64)), (problem.x.shape.images, 2)
    return one_step("clear phases", call, replace(problem, out=out, out_shape=shape))


def on_grids(call: Call, options: Options) -> Problem:
    """The problem of keeping one polyphase grid."""
    height, width = _image_size(call, options)
    if height % options.stride[0] or width % options.stride[1]:
        raise ValueError(
            f"stride {options.stride} must divide the size of x, {height}x{width}, or its grids "
            "would not turn into each other under a circular shift; crop or pad x"
        )
    return _selecting(call, (1, 1), options)


def _sampling(operation: str, call: Call, problem: Problem) -> Program:
    images, stride, (phase,) = problem.x.shape.images, problem.options.stride, call.weights
    if phase.dtype.kind not in "iu":
        raise TypeError(f"phase must hold integers, got {phase.dtype}")
    if phase.shape not in ((images, 2), (2,)):
        raise ValueError(
            f"phase must have shape ({images}, 2), a pair for each sample, or be one pair; "
            f"got shape {phase.shape}"
        )
    prepare = functools.partial(checked_phases, images, stride)
    return _with_prepared(one_step(operation, call, problem), prepare)


def checked_phases(images: int, stride: Sizes, phase: Array) -> Array:
    """A fresh, contiguous (images, 2) array."""
    pairs = phase if phase.ndim == 2 else phase[None]
    for row, column in pairs.tolist():  # for a usual batch, far quicker than NumPy
        if not (0 <= row < stride[0] and 0 <= column < stride[1]):
            raise ValueError(
                f"phase must be at least 0 and below the stride {stride}, got {[row, column]}"
            )
    return (pairs if pairs is phase else pairs.repeat(images, 0)).astype(np.int64, "C")


def locally_connected(
    call: Call, stride: Any, padding: Any, mode: Any, fill: Any, layout: Any, device: Any
) -> Program:
    """Its step takes real weights and biases, each by output pixel and then by channel."""
    weight, bias = call.weight_and_bias
    options = parse_options(
        stride, padding, padding_mode=mode, fill=fill, layout=layout, device=device
    )
    dtypes.check("weight", weight.dtype)
    if len(weight.shape) != 6 or 0 in weight.shape:
        raise ValueError(
            f"weight must have shape (H', W', O, C, kH, kW), with no empty axis, got {weight.shape}"
        )
    if bias is not None and bias.shape not in ((), weight.shape[2:3], weight.shape[:3]):
        raise ValueError(
            f"bias must be a scalar or have shape {weight.shape[2:3]} or {weight.shape[:3]}, "
            f"got shape {bias.shape}"
        )
    one_pixel = Spec(weight.shape[2:], weight.dtype), bias and Spec((), bias.dtype)
    problem = describe(call.inputs[0], *one_pixel, options, None, call.channels_last)
    if problem.out.shape[2:] != weight.shape[:2]:
        raise ValueError(
            f"weight must have shape {problem.out.shape[2:] + weight.shape[2:]}, a filter for each "
            f"output pixel at this stride and padding, got {weight.shape}"
        )

    def weights(weight: Array, _: Any = None) -> Array:
        return real_weight(problem, weight.reshape(-1, *weight.shape[3:]))

    def biases(weight: Array, bias: Any = 0) -> Array:
        return real_bias(problem, np.full(weight.shape[:3], bias).ravel())

    return _with_prepared(one_step("locally connected", call, problem), weights, biases)


def _with_prepared(program: Program, *functions: Any) -> Program:
    """Its one step takes what each function makes of the weights on the host, in their place."""
    (step,) = program.steps
    x, *weights, out = step.operands
    sources = tuple(weight.buffer for weight in weights)
    prepared = (Operand(Prepared(make, sources, make)) for make in functions)
    return program._replace(steps=[step._replace(operands=(x, *prepared, out))])


def _image_size(call: Call, options: Options) -> Pair:
    return geometry.image_axes(call.inputs[0].shape, options.layout)[1][2:]


def _averaging(call: Call, window: Pair, options: Options) -> Problem:
    """A problem whose result follows the table of types, as for floating weights."""
    return describe(call.inputs[0], Spec(window, FLOAT32), None, options, None, call.channels_last)


def _selecting(call: Call, window: Pair, options: Options) -> Problem:
    """A problem whose results are values of x or the fill, and so keep their type."""
    problem, dtype = _averaging(call, window, options), dtypes.native(call.inputs[0].dtype)
    precision = problem.types.precision if dtypes.kind(dtype) in "fc" else dtype
    types = Types(precision, dtype.kind == "c", dtype, dtype)
    return _with_result(replace(problem, types=types), call, problem.out_shape, dtype)


def _with_result(problem: Problem, call: Call, shape: tuple[int, ...], dtype: DType) -> Problem:
    """`problem` with a result of another shape or type, on the same axes as x."""
    out = check_out(None, shape, dtype, call.channels_last)
    arranged = geometry.arrangement(len(shape), problem.options.layout)
    return replace(problem, out=view(out, arranged), out_shape=shape)


def _ordered(dtype: DType) -> DType:
    if dtype.kind == "c":
        raise TypeError(f"x has type {dtype}, whose values have no largest; pool abs(x) or x.real")
    return dtype


def _lowest(dtype: DType) -> float:
    """The value that never wins a maximum."""
    if dtypes.kind(dtype) in "iu":
        return np.iinfo(dtype).min
    return 0 if dtype.kind == "b" else -math.inf


def _with_exact_fill(options: Options, fill: Any, dtype: DType) -> Options:
    """Check that a result of this type can hold `fill`, and keep all of an integer's digits."""
    kind = dtypes.kind(dtypes.check("x", dtype))
    if isinstance(options.fill, complex) and kind != "c":
        raise TypeError(f"fill={fill!r} is complex, but the result keeps x's type, {dtype}")
    if kind in "fc":
        return options
    largest = 1 if kind == "b" else np.iinfo(dtype).max
    if not (float(fill).is_integer() and _lowest(dtype) <= int(fill) <= largest):
        raise ValueError(
            f"fill must be a whole number from {_lowest(dtype)} to {largest}, since the result "
            f"keeps x's type, {dtype}; got {fill!r}"
        )
    return options._replace(fill=int(fill))
