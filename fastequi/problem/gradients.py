"""Check the arguments of the gradients, and describe each as a `Problem`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..kernels.rules.axes import Axes
from . import dtypes, geometry
from .arrays import Spec, check_out, view
from .convolution import Problem, check_weights, describe
from .options import Options, Sizes, integer, sizes


def transposed(
    y: Spec,
    weight: Spec,
    bias: Spec | None,
    options: Options,
    output_padding: Any,
    output_size: Any,
    out: Spec | None,
    channels_last: bool,
) -> Problem:
    """y as the input, and the slides of the convolution whose result has y's shape."""
    check_weights(weight, None, options)
    dtypes.check("y", y.dtype)
    rank = options.rank
    channels = weight.shape[0] if len(weight.shape) > rank else None
    _, given = geometry.image_axes(y.shape, options.layout, channels, "y", rank)
    if channels is not None:
        if given.channels != channels:
            raise ValueError(
                f"y of shape {y.shape} has {given.channels} channels in layout "
                f"{options.layout_name}, but weight of shape {weight.shape} needs {channels}"
            )
        turned = weight.shape[1] * options.groups, channels // options.groups
        weight = weight._replace(shape=(*turned, *weight.shape[2:]))
    # Channels, bias and types are those of a convolution with the weight's axes swapped.
    options = options._replace(fill=0.0)
    swapped = describe(y, weight, bias, options._replace(padding="same"), None)

    arranged = geometry.arrangement(len(swapped.out_shape), options.layout, rank)
    if isinstance(output_size, tuple) and len(output_size) == len(arranged.order) > rank:
        output_size = arranged.spread(output_size, 1)[2:]  # a whole shape, such as x.shape
    kernel = weight.shape[-rank:]
    slides = [geometry.slide(0, kernel[axis], options, axis) for axis in range(rank)]
    least = [(n - 1) * s.stride + s.span - s.padded for n, s in zip(given[2:], slides, strict=True)]
    extra = sizes("output_padding", output_padding, rank, 0)
    wanted = None if output_size is None else sizes("output_size", output_size, rank)
    size = transposed_size(least, options.stride, options.dilation, extra, wanted)
    shape = arranged.pick((*swapped.out.shape[:2], *size))
    out = check_out(out, shape, swapped.types.result, channels_last)
    return dataclasses.replace(
        swapped,
        out=view(out, arranged),
        out_shape=out.shape,
        slides=tuple(slide._replace(size=n) for slide, n in zip(slides, size, strict=True)),
        options=options,
    )


def transposed_size(
    least: Sequence[int], stride: Sequence[int], dilation: Sequence[int], extra: Sizes, wanted: Any
) -> Sizes:
    """The result's size in space. A stride maps the sizes from `least` on to y's."""
    axes = range(len(least))
    if any(extra[axis] >= max(stride[axis], dilation[axis]) for axis in axes):
        raise ValueError(
            f"output_padding must be less than the stride {stride} or the dilation {dilation}, "
            f"got {extra}"
        )
    size = tuple(least[axis] + extra[axis] for axis in axes)
    if wanted is None:
        if any(length < 1 for length in size):
            raise ValueError(f"the result would have size {size}; use less padding, or a larger y")
        return size
    most = tuple(least[axis] + stride[axis] - 1 for axis in axes)
    if not all(least[axis] <= wanted[axis] <= most[axis] for axis in axes):
        raise ValueError(
            f"output_size must be from {tuple(least)} to {most}, the sizes that conv2d maps to "
            f"y's, got {wanted}"
        )
    if any(extra) and tuple(wanted) != size:
        raise ValueError(f"output_padding={extra} contradicts output_size={wanted}; pass only one")
    return tuple(wanted)


def weight_gradient(
    x: Spec,
    weight_shape: Any,
    grad_output: Spec,
    options: Options,
    out: Spec | None,
    channels_last: bool,
) -> tuple[Problem, Spec]:
    """The forward convolution with `grad_output` as its `out`, and the result."""
    if not isinstance(weight_shape, tuple):
        raise TypeError(f"weight_shape must be a tuple such as weight.shape, got {weight_shape!r}")
    shape = tuple(integer("weight_shape", size, 1) for size in weight_shape)
    # The table of types has the output's gradient in the weight's place.
    problem = describe(
        x, Spec(shape, dtypes.check("grad_output", grad_output.dtype)), None, options, None
    )
    if grad_output.shape != problem.out_shape:
        raise ValueError(
            f"grad_output must have the shape of conv2d's result, {problem.out_shape}, "
            f"got {grad_output.shape}"
        )
    arranged = geometry.arrangement(len(grad_output.shape), options.layout, options.rank)
    out = check_out(out, shape, problem.types.result, channels_last)
    return dataclasses.replace(problem, out=view(grad_output, arranged)), out


def real_shape(problem: Problem) -> Axes:
    """A weight's shape with a row and a column for each part of a complex channel."""
    outputs = problem.out.shape.channels * (1 + (problem.out.dtype.kind == "c"))
    return geometry.axes([outputs, problem.inputs, *(slide.taps for slide in problem.slides)])
