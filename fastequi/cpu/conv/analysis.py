"""Find a weight's structure, and the narrowest types in which integer data sum exactly under it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...kernels.cpu.conv.analysis import Analysis, analysis
from ...kernels.cpu.engine.launch import Place
from ...kernels.cpu.engine.records import Tables
from ...kernels.rules import summation
from ...kernels.rules.structure import (
    BOX,
    FACTORS,
    KIND,
    PLAIN,
    SCALE,
    SEPARABLE,
    SYMMETRIC,
)
from ...problem import low_rank
from ...problem.arrays import Array
from ...problem.convolution import Problem
from ...problem.dtypes import FLOAT32, DType
from ...problem.structure import Structure
from ...problem.weights import as_applied, real_bias, real_weight
from ...program.convolution import has_one_real_input, structure_counts
from ...program.executable import Buffers
from ..engine import jobs

_FINEST_GRID = 2.0**15
_FLOAT32_INTEGERS = 2**24
_MOST_COMPARED = 4096  # values; looking for zeros in a larger weight would slow learned layers
_SUM_TYPES: tuple[DType, ...] = np.dtype(np.int16), np.dtype(np.uint16), FLOAT32


class Findings(NamedTuple):
    structure: Structure
    kernels: Array  # (kernels, rows, columns); a single one if they are all alike
    descriptions: Array  # of each
    biases: Array
    unit: Any = 1  # what a kernel was divided by, to make it integers


def may_have_structure(problem: Problem) -> bool:
    return structure_counts(problem) or (
        has_one_real_input(problem) and bool(_input_range(problem))
    )


def find(problem: Problem, weight: Array, bias: Array | None = None) -> Findings | None:
    """None if nothing would be gained by knowing more than the weight's shape."""
    weight = real_weight(problem, as_applied(problem, weight))
    kernels, biases = weight.reshape(-1, *weight.shape[-2:]), real_bias(problem, bias)
    if len(kernels) > 1 and kernels[0, 0, 0] == kernels[1, 0, 0] and (kernels == kernels[0]).all():
        kernels = kernels[:1]
    found = _in_floats(problem, kernels, biases)
    found = _in_integers(problem, kernels, biases, found) or found
    if found is None:
        return None
    is_shared = len(kernels) == 1 and bool((biases == biases[0]).all())
    return found._replace(structure=found.structure._replace(is_shared=is_shared))


def _in_floats(problem: Problem, kernels: Array, biases: Array) -> Findings | None:
    if not structure_counts(problem):
        return None
    descriptions, exact = _descriptions(kernels), problem.options.exact
    kinds = _kinds(descriptions)
    if not exact and not set(kinds) <= {SEPARABLE, BOX}:
        factors = low_rank.factors(kernels)
        # A symmetric kernel's own sum is as long as that of one term for every four rows.
        most = len(kernels[0]) // 4 if set(kinds) == {SYMMETRIC} else math.inf
        if factors is not None and factors.shape[1] <= most:
            header = np.ones((len(kernels), FACTORS), kernels.dtype)
            descriptions = np.hstack([header, factors.reshape(len(kernels), -1)])
            structure = Structure(bytes([SEPARABLE]), False, terms=factors.shape[1])
            return Findings(structure, kernels, descriptions, biases)
    if kinds != bytes([PLAIN]) and (exact or PLAIN not in kinds):
        return Findings(Structure(kinds, exact), kernels, descriptions, biases)
    is_sparse = kernels.size <= _MOST_COMPARED and 2 * np.count_nonzero(kernels) <= kernels.size
    if is_sparse and kinds == bytes([PLAIN]) and _is_one_chain(problem):
        structure = Structure(kinds, False, nonzeros=_nonzeros(kernels))
        return Findings(structure, kernels, descriptions, biases)
    return None


def _in_integers(
    problem: Problem, kernels: Array, biases: Array, in_floats: Findings | None
) -> Findings | None:
    """Sums of integers are exact, and so the same in any order and in any type that holds them."""
    if (limits := _input_range(problem)) is None:
        return None
    unit: Any = _grid(kernels)
    is_dyadic = unit is not None
    if not is_dyadic:
        if in_floats is None or in_floats.structure.kinds != bytes([BOX]):
            return None
        unit = kernels[:, 0, 0]
    integers = kernels / np.reshape(unit, (-1, 1, 1))
    products = np.multiply.outer(integers.astype(float), limits)
    low, high = products.min(-1).sum((1, 2)).min(), products.max(-1).sum((1, 2)).max()
    sum_type = _holding(low, high) if high - low < _FLOAT32_INTEGERS else None
    descriptions = _descriptions(integers)
    kinds = _kinds(descriptions)
    if sum_type is None or (PLAIN in kinds and not _is_one_chain(problem)):
        return None

    scaling_type = None
    offsets = biases.astype(float) / unit if is_dyadic else None
    if offsets is not None and (offsets == np.rint(offsets)).all():
        rounding = 0.5 / unit
        fitting = _holding(low + min(offsets.min(), 0), high + max(offsets.max(), 0) + rounding)
        only_shifts = problem.out.dtype.kind in "iu" and not problem.options.activation
        if fitting and fitting.kind != "f" and only_shifts and (descriptions[:, SCALE] == 1).all():
            sum_type = scaling_type = fitting
        elif fitting:
            scaling_type = FLOAT32
    structure = Structure(
        kinds=kinds,
        is_binding=problem.options.exact and not is_dyadic,
        nonzeros=_nonzeros(kernels),
        sum_type=sum_type,
        scaling_type=scaling_type,
    )
    return Findings(
        structure, kernels=integers, descriptions=descriptions, biases=biases, unit=unit
    )


def _input_range(problem: Problem) -> tuple[int, int] | None:
    """The least and the largest padded cell, if they are integers of at most 16 bits."""
    dtype = problem.x.dtype
    if (
        dtype.kind not in "biu"
        or dtype.itemsize > 2
        or problem.options.nan_policy == "omit"
        or problem.x.is_virtual
    ):
        return None
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    fills = [slide.fill.real for slide in problem.slides]
    return (low, high) if all(low <= f <= high and f == int(f) for f in fills) else None


def _grid(kernels: Array) -> float | None:
    """The largest power of two, up to one, of which every weight is a multiple."""
    if not (float(kernels[0, 0, 0]) * _FINEST_GRID).is_integer():
        return None  # which spares a learned weight the rest
    if not abs(kernels).max() < _FLOAT32_INTEGERS:
        return None
    steps = kernels * _FINEST_GRID
    if (steps != np.rint(steps)).any():
        return None
    bits = int(np.bitwise_or.reduce(steps.astype(np.int64), None)) | int(_FINEST_GRID)
    return (bits & -bits) / _FINEST_GRID


def _holding(low: float, high: float) -> DType | None:
    """The first of the sums' types that holds every integer from `low` to `high`."""
    ends = (-(2**15), 2**15), (0, 2**16), (-_FLOAT32_INTEGERS, _FLOAT32_INTEGERS)
    fitting = (t for t, (a, b) in zip(_SUM_TYPES, ends, strict=True) if a <= low and high < b)
    return next(fitting, None)


def _is_one_chain(problem: Problem) -> bool:
    taps = problem.rows.taps, problem.columns.taps
    return problem.area <= summation.SMALL_AREA and not summation.is_large(*taps)


def _nonzeros(kernels: Array) -> int:
    """A kernel's mean count, rounded up to three bits, so that similar weights share a plan."""
    count = -(-np.count_nonzero(kernels) // len(kernels))
    return int(count + -count % (1 << max(int(count).bit_length() - 3, 0)))


def _kinds(descriptions: Array) -> bytes:
    kinds: bytes = descriptions[:, KIND].astype(np.uint8).tobytes()
    return kinds[:1] if kinds.count(kinds[0]) == len(kinds) else kinds


def _descriptions(kernels: Array) -> Array:
    count, rows, columns = kernels.shape
    descriptions = np.zeros((count, FACTORS + rows + columns), kernels.dtype)
    _analyser(kernels.shape, kernels.itemsize)((kernels, descriptions))
    return descriptions


@functools.lru_cache(256)
def _analyser(shape: tuple[int, ...], size: int) -> Callable[[Buffers], None]:
    work = jobs.Work(analysis(size), Analysis(*shape), Tables(), jobs.spread(1, 0, 1))
    return jobs.launcher(work, [Place(0), Place(1)]).run
