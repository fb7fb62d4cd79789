"""Write small matrices as short sums of outer products, for `exact=False`."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import DType

_MOST_RANK = 4
_LEAST_SIDE = 5
_TOLERANCE = 8  # the residual's norm over the kernel's, in the precision's epsilons


def factors(kernels: NDArray[Any]) -> NDArray[Any] | None:
    """For each kernel and term, its column and then its row. None if one needs too many terms."""
    if min(kernels.shape[1:]) < _LEAST_SIDE:
        return None
    return _eliminate(kernels.tobytes(), kernels.shape, kernels.dtype)


# Keyed by content, since `conv2d` is given its weights anew with every call.
@functools.lru_cache(16)
def _eliminate(data: bytes, shape: tuple[int, ...], dtype: DType) -> NDArray[Any] | None:
    """Elimination with full pivoting, unlike an SVD, keeps a separable kernel's signs and zeros."""
    rest = np.frombuffer(data, dtype).reshape(shape).astype(float)
    each, terms = np.arange(len(rest)), []
    with np.errstate(all="ignore"):
        scale = abs(rest).max((1, 2), keepdims=True, initial=np.finfo(float).tiny)
        allowed = _TOLERANCE * np.finfo(dtype).eps * np.linalg.norm(rest / scale, axis=(1, 2))
        for _ in range(_MOST_RANK):
            i, j = np.unravel_index(abs(rest).reshape(len(rest), -1).argmax(1), shape[1:])
            pivot = rest[each, i, j]
            column, row = rest[each, :, j], rest[each, i] / np.where(pivot, pivot, 1)[:, None]
            rest = rest - column[:, :, None] * row[:, None, :]
            terms.append(np.hstack([column, row]))
            if (np.linalg.norm(rest / scale, axis=(1, 2)) <= allowed).all():
                return np.stack(terms, 1).astype(dtype)
    return None
