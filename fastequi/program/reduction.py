"""A weight's gradient: a device sums splits of the pixels, and a convolution adds the splits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..kernels.rules.axes import Axes
from ..problem import geometry, gradients, stacks
from ..problem.arrays import Spec, View, view
from ..problem.convolution import Problem
from ..problem.dtypes import Types
from ..problem.geometry import pointwise, window
from ..problem.gradients import real_shape
from ..problem.options import convolution_options, integers
from . import planes
from .convolution import PLAIN, blanking, copying, working_types
from .steps import Call, Constant, Operand, Program, Step, Temporary

_C_ORDER = geometry.arrangement(4, None)


def weight_gradient(call: Call, weight_shape: Any, *arguments: Any, rank: int = 2) -> Program:
    """A step's problem is the forward convolution, with the output's gradient as its `out`.

    Its operands are x, that gradient and the result, and its details are the result's `View`.
    """
    options, names = convolution_options(rank, *arguments), ("x", "grad_output")
    leading = [array.shape[: -rank - 1] for array in call.inputs]
    if max(map(len, leading)) > 1 and leading[0] != leading[1]:
        raise ValueError(f"grad_output must have x's leading axes, {leading[0]}, got {leading[1]}")
    x, grad = (stacks.as_one_batch(*each, rank) for each in zip(names, call.inputs, strict=True))
    problem, result = gradients.weight_gradient(
        x, integers("weight_shape", weight_shape), grad, options, call.out, call.channels_last
    )
    out, (*read, written) = (
        view(result, geometry.arrangement(len(result.shape), None, rank)),
        call.operands(result),
    )
    steps = [
        Step("weight gradient", part, (*read, written.at(start)), kernels)
        if problem.out.shape.images
        else blanking(replace(part, out=kernels, options=PLAIN), (read[0], written.at(start)))
        for part, kernels, start in _on_planes(problem, out)
    ]
    return Program(call, problem, result, steps)


def _on_planes(problem: Problem, out: View) -> Iterator[tuple[Problem, View, int]]:
    """Problems on planes, each with its part of the result, and where that starts."""
    if len(problem.slides) == 2:
        yield problem, out, 0
    elif len(problem.slides) == 1:
        shape, strides = out.shape, out.strides
        rows = View(
            Axes(*shape[:2], 1, shape[2]),
            Axes(*strides[:2], shape[2] * strides[2], strides[2]),
            out.dtype,
        )
        yield planes.on_planes(problem), rows, 0
    else:  # one for each of the window's depths
        slide = problem.slides[0]
        shape, strides = (geometry.axes(each[:2] + each[3:]) for each in (out.shape, out.strides))
        kernels = View(shape, strides, out.dtype)
        grad = planes.through_depth(problem.out, pointwise(slide.outputs), 1)
        for tap in range(slide.taps):
            lead, trail = (n * slide.dilation for n in (tap, slide.taps - 1 - tap))
            one = slide._replace(taps=1, before=slide.before - lead, after=slide.after - trail)
            part = planes.with_planes(problem, planes.through_depth(problem.x, one, 1), grad)
            yield (
                part,
                kernels,
                out.strides[2] * (slide.taps - 1 - tap if problem.options.flip else tap),
            )


def adding_splits(step: Step, splits: int) -> tuple[Operand, list[Step]]:
    """Where a device puts an array of `real_shape` for each split, and the steps that add them."""
    problem, out, result, types = step.problem, step.details, step.operands[-1], step.problem.types
    terms = splits * (problem.groups if problem.shares_kernel else 1)
    is_dense = out == view(Spec(out.shape, out.dtype), _C_ORDER)
    if is_dense and terms == 1 and out.dtype == types.precision == types.rounded:
        return result, []
    sums = Operand(Temporary((splits, *real_shape(problem)), types.precision))
    if is_dense:
        return sums, [_adding(problem, terms, out, types, sums, result)]
    working = working_types(types, False)
    dense = view(Spec(out.shape, working.result), _C_ORDER)
    total = Operand(Temporary(out.shape, dense.dtype))
    return sums, [
        _adding(problem, terms, dense, working, sums, total),
        copying(replace(problem, out=out, options=PLAIN), dense, (total, result)),
    ]


def _adding(
    problem: Problem, terms: int, out: View, types: Types, source: Operand, target: Operand
) -> Step:
    """The convolution that adds the terms as channels, and joins the parts of complex ones."""
    size = types.precision.itemsize
    parts = 1 + (problem.out.dtype.kind == "c"), 1 + problem.types.reads_complex
    if types.is_complex:
        shape = Axes(problem.area, 1, *out.shape[:2])
        strides = Axes(out.dtype.itemsize, 0, *out.strides[:2])
        factors = np.array([[1, 1j], [1j, -1]])[: parts[0], : parts[1]]
    else:
        shape, strides = Axes(1, 1, 1, math.prod(out.shape)), Axes(0, 0, 0, out.dtype.itemsize)
        factors = np.ones((1, 1), types.precision)
    rows, columns = (window(n * k, 0, n, k, k) for n, k in zip(shape[2:], parts, strict=True))
    cell = shape.images * size
    sums = View(
        Axes(shape.images, terms, rows.size, columns.size),
        Axes(size, rows.size * columns.size * cell, columns.size * cell, cell),
        types.precision,
    )
    adding = Problem(
        x=sums,
        out=View(shape, strides, out.dtype),
        out_shape=shape,
        slides=(rows, columns),
        groups=1,
        shares_kernel=False,
        bias_per_channel=False,
        types=types._replace(reads_complex=False),
        options=PLAIN,
    )
    weight = Operand(Constant(np.tile(factors, (1, terms, 1, 1))))
    return Step("convolution", adding, (source, weight, target))
