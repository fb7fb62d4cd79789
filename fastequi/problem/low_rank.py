"""Write small matrices as short sums of outer products, for separable passes."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .dtypes import DType, kind

MOST_RANK = 4
_LEAST_SIDE = 5
_TOLERANCE = 8  # the residual's norm over the kernel's, in the precision's epsilons


class Ranks(NamedTuple):
    """The most terms that any of a weight's kernels needs, in each precision; 0 if too many."""

    single: int = 0
    double: int = 0

    def at(self, precision: DType) -> int:
        return self.single if precision.itemsize == 4 else self.double


def ranks(weight: Any) -> Ranks:
    if not isinstance(weight, np.ndarray) or weight.size == 0:
        return Ranks()
    is_depthwise = weight.ndim == 2 or (weight.ndim == 4 and weight.shape[1] == 1)
    if not is_depthwise or min(weight.shape[-2:]) < _LEAST_SIDE or kind(weight.dtype) not in "biuf":
        return Ranks()
    return _eliminate(weight.tobytes(), weight.shape[-2:], weight.dtype)[1]


def factors(weight: NDArray[Any], rank: int) -> NDArray[Any]:
    """For each kernel and term, its column and then its row."""
    terms = _eliminate(weight.tobytes(), weight.shape[-2:], weight.dtype)[0]
    return np.ascontiguousarray(terms[:, :rank], weight.dtype)


# Keyed by content, since `conv2d` is given its weights anew with every call.
@functools.lru_cache(16)
def _eliminate(data: bytes, shape: tuple[int, int], dtype: DType) -> tuple[NDArray[Any], Ranks]:
    """The first terms of each kernel, and how many of them are needed.

    Elimination with full pivoting, unlike an SVD, keeps a separable kernel's signs and zeros.
    """
    rest = np.frombuffer(data, dtype).reshape(-1, *shape).astype(float)
    each, terms, residuals = np.arange(len(rest)), [], []
    with np.errstate(all="ignore"):
        scale = abs(rest).max((1, 2), keepdims=True, initial=np.finfo(float).tiny)
        norm = np.linalg.norm(rest / scale, axis=(1, 2)).clip(1e-30)
        for _ in range(MOST_RANK):
            i, j = np.unravel_index(abs(rest).reshape(len(rest), -1).argmax(1), shape)
            pivot = rest[each, i, j]
            column, row = rest[each, :, j], rest[each, i] / np.where(pivot, pivot, 1)[:, None]
            rest = rest - column[:, :, None] * row[:, None, :]
            terms.append(np.hstack([column, row]))
            residuals.append(np.max(np.linalg.norm(rest / scale, axis=(1, 2)) / norm, initial=0))
    fits = [np.less_equal(residuals, _TOLERANCE * np.finfo(t).eps) for t in ("f4", "f8")]
    return np.stack(terms, 1), Ranks(*(int(fit.argmax()) + 1 if fit.any() else 0 for fit in fits))
