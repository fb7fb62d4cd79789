"""`nan_policy="omit"` on a GPU: two convolutions into a temporary array, and their quotient."""

import math
from dataclasses import replace
from typing import Any

from ..problem.arrays import Array, Spec, view
from ..problem.geometry import arrangement, pointwise
from ..program import missing
from ..program.steps import Operand, Prepared, Step, Temporary
from .work import on_cpu


def steps(step: Step) -> list[Step]:
    problem, (x, *weights, out) = step.problem, step.operands
    shape, dtype = problem.out.shape, problem.types.precision
    sums, both = (
        view(Spec(shape, dtype), arrangement(4, None)),
        Operand(Temporary((2, *shape), dtype)),
    )
    halves = [
        Step("convolution", half, (x, weights[0], both.at(n * math.prod(shape) * dtype.itemsize)))
        for n, half in enumerate(missing.halves(problem, sums))
    ]

    def make(*arrays: Any) -> Array:
        return missing.totals(problem, *map(on_cpu, arrays))

    totals = Prepared(
        ("totals", dtype, shape.channels), tuple(each.buffer for each in weights), make
    )
    last = replace(problem, x=sums, slides=tuple(map(pointwise, shape[2:])), groups=shape.channels)
    return [*halves, Step("quotient", last, (both, Operand(totals), out))]
