"""`nan_policy="omit"`: a convolution of the valid values, over one of their validity."""

import math
from dataclasses import replace

import numpy as np

from ..kernels.rules.formats import VALIDITY, VALUES
from ..problem.arrays import Array, View
from ..problem.convolution import Problem
from ..problem.geometry import Slide
from ..problem.options import Border, Options
from ..problem.weights import as_applied, real_bias, real_weight
from .convolution import working_types


def halves(problem: Problem, sums: View) -> list[Problem]:
    """The problems of the two sums, which have no bias, and go to arrays like `sums`."""

    def half(reading: str) -> Problem:
        def read(fill: complex) -> complex:
            return 0.0 if math.isnan(fill.real) else fill if reading == VALUES else 1.0

        def padded(slide: Slide) -> Slide:
            borders = (
                Border(m, read(fill) if m == "constant" else 0.0) for m, fill in slide.borders
            )
            return slide.with_borders(*borders)

        depth = problem.x.depth and problem.x.depth._replace(slide=padded(problem.x.depth.slide))
        return replace(
            problem,
            x=problem.x._replace(depth=depth, reading=reading),
            out=sums,
            slides=tuple(map(padded, problem.slides)),
            bias_per_channel=False,
            types=working_types(problem.types, False),
            options=problem.options._replace(activation=None, nan_policy="propagate"),
        )

    return [half(VALUES), half(VALIDITY)]


def refuse_omitting(options: Options) -> None:
    if options.nan_policy == "omit":
        raise ValueError(
            "nan_policy='omit' is not linear, so it has no transpose; use a layer without it"
        )


def check_signs(weight: Array, rank: int) -> None:
    """Each output channel may have a sign of its own."""
    rows = weight.reshape(len(weight) if weight.ndim > rank else 1, -1)
    has_one_sign = weight.dtype.kind != "c" and ((rows >= 0).all(1) | (rows <= 0).all(1)).all()
    if not (has_one_sign and np.isfinite(rows).all()):
        raise ValueError(
            "nan_policy='omit' needs finite real kernels of one sign, since it divides by their "
            "sum over the valid cells; fill the holes with a smoothing kernel, then apply this one"
        )


def totals(problem: Problem, weight: Array, bias: Array | None = None) -> Array:
    """For each output channel, the sum of its weights and its bias."""
    weight = real_weight(problem, as_applied(problem, weight))
    check_signs(weight, 2)
    table = np.empty((problem.out.shape.channels, 2), problem.types.precision)
    table[:, 0] = weight.reshape(-1, problem.taps).sum(1, np.float64)
    table[:, 1] = real_bias(problem, bias)
    return table
