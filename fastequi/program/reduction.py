"""Plan a weight's gradient: a device sums splits of the pixels, and a convolution adds them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..kernels.rules.axes import Axes
from ..problem import geometry
from ..problem.arrays import Spec, View, view
from ..problem.convolution import Problem
from ..problem.dtypes import Types
from ..problem.options import parse_options
from .steps import (
    FIRST_BUFFER,
    INPUT,
    ONE,
    OUT,
    Convolutions,
    Piece,
    Program,
    Summing,
    blanking,
    copying,
    real_shape,
    window,
    working_types,
)

_C_ORDER, _OPTIONS = geometry.arrangement(4, None), parse_options()


def reduction(problem: Problem, weight: Spec, plan_sums: Callable[[Problem], Any]) -> Program:
    """`problem` is the forward convolution, with the output's gradient as its `out`."""
    out, types = view(weight, geometry.arrangement(len(weight.shape), None)), problem.types
    if not problem.out.shape.images:
        return Program(
            weight, [Convolutions(INPUT, OUT, [Piece(blanking(out, types, _OPTIONS), ONE)])], []
        )

    sums, first, second = plan_sums(problem), FIRST_BUFFER, FIRST_BUFFER + 1
    terms = sums.splits * (problem.groups if problem.shares_kernel else 1)
    is_dense = out == view(Spec(out.shape, out.dtype), _C_ORDER)
    if is_dense and terms == 1 and out.dtype == types.precision == types.rounded:
        return Program(weight, [Summing(OUT, sums)], [])

    buffers = [sums.splits * math.prod(real_shape(problem)) * types.precision.itemsize]
    if is_dense:
        steps = [Convolutions(first, OUT, [_adding(problem, terms, out, types)])]
    else:
        working = working_types(types, False)
        dense = view(Spec(out.shape, working.result), _C_ORDER)
        buffers.append(math.prod(out.shape) * dense.dtype.itemsize)
        steps = [
            Convolutions(first, second, [_adding(problem, terms, dense, working)]),
            Convolutions(second, OUT, [Piece(copying(dense, out, (0, 0), types, _OPTIONS), ONE)]),
        ]
    return Program(weight, [Summing(first, sums), *steps], buffers)


def _adding(problem: Problem, terms: int, out: View, types: Types) -> Piece:
    """The convolution that adds the terms as channels, and joins the parts of complex ones."""
    size = types.precision.itemsize
    parts = 1 + (problem.out.dtype.kind == "c"), 1 + problem.types.reads_complex
    if types.is_complex:
        shape = Axes(problem.area, 1, *out.shape[:2])
        strides = Axes(out.dtype.itemsize, 0, *out.strides[:2])
        factors = np.array([[1, 1j], [1j, -1]])[: parts[0], : parts[1]]
    else:
        shape, strides = Axes(1, 1, 1, math.prod(out.shape)), Axes(0, 0, 0, out.dtype.itemsize)
        factors = ONE
    rows, columns = (window(n * k, 0, n, k, k) for n, k in zip(shape[2:], parts, strict=True))
    cell = shape.images * size
    sums = View(
        Axes(shape.images, terms, rows.size, columns.size),
        Axes(size, rows.size * columns.size * cell, columns.size * cell, cell),
        types.precision,
    )
    adding = Problem(
        sums, View(shape, strides, out.dtype), shape, (rows, columns), 1, False, False,
        types._replace(reads_complex=False), _OPTIONS,
    )  # fmt: skip
    return Piece(adding, np.tile(factors, (1, terms, 1, 1)))
