"""Plan a weight's gradient: a device sums splits of the pixels, and a convolution adds the splits."""

import math
from typing import Any

import numpy as np

from .. import geometry
from ..kernels.cpu.copy import Axes
from ..problem import Problem, Spec, View, view
from ..weights import real_weights
from .steps import (
    ONE,
    Device,
    Together,
    blanking,
    copying,
    real_shape,
    step_options,
    window,
    working_types,
)

_C_ORDER = geometry.arrangement(4, None)


class Reduction:
    """`problem` is the forward convolution, with the output's gradient as its `out`."""

    def __init__(self, problem: Problem, weight: Spec, device: Device) -> None:
        self.problem, self.weight, self._device = problem, weight, device
        self._options = step_options(problem.options, False)._replace(exact=True)
        # Each with its weights, and the bytes of its result; 0 if that is the gradient itself.
        self._steps: list[tuple[Together, Any, int]] = []
        out, types = view(weight, geometry.arrangement(len(weight.shape), None)), problem.types
        self._sums = device.weight_sums(problem) if problem.out.shape.images else None
        if self._sums is None:
            self._add_step(blanking(out, types, self._options), ONE)
            return

        size = types.precision.itemsize
        terms = self._sums.splits * (problem.groups if problem.shares_kernel else 1)
        dense = view(Spec(out.shape, out.dtype), _C_ORDER)
        is_dense = all(
            n == 1 or a == b for n, a, b in zip(out.shape, out.strides, dense.strides, strict=True)
        )
        self._sums_bytes = self._sums.splits * math.prod(real_shape(problem)) * size
        if is_dense and terms == 1 and out.dtype == types.precision == types.rounded:
            self._sums_bytes = 0
        elif is_dense:
            self._add_step(*self._adding(terms, dense, types))
        else:
            working = working_types(types, False)
            dense = view(Spec(out.shape, working.result), _C_ORDER)
            self._add_step(
                *self._adding(terms, dense, working), dense.shape.images * dense.strides.images
            )
            self._add_step(copying(dense, out, (0, 0), types, self._options), ONE)

    def _adding(self, terms: int, out: View, types: Any) -> tuple[Problem, Any]:
        """The convolution that adds the terms as channels, and joins the parts of complex ones."""
        problem, size = self.problem, types.precision.itemsize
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
            sums, View(shape, strides, out.dtype), shape, rows, columns, 1, False, False,
            types._replace(reads_complex=False), self._options,
        )  # fmt: skip
        return adding, np.broadcast_to(factors, (1, terms, *parts))

    def _add_step(self, problem: Problem, weight: Any, result_bytes: int = 0) -> None:
        schedule = self._device.convolve(problem)
        together = self._device.together([schedule], [0])
        prepared = schedule.prepare(*real_weights(problem, weight, None))
        self._steps.append((together, together.bundle([prepared]), result_bytes))

    def run(self, x: Any, grad_output: Any, out: Any) -> None:
        source = out
        if self._sums is not None:
            source = self._device.empty(self._sums_bytes) if self._sums_bytes else out
            self._sums.run(x, grad_output, source)
        for together, weights, size in self._steps:
            target = self._device.empty(size) if size else out
            together.run(source, weights, target)
            source = target
