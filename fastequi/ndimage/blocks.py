"""Cut a result into blocks, so that what lies between two passes stays small, and in cache."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..problem.arrays import Array
from ..problem.dtypes import DType
from .terms import Window

Block = tuple[slice, ...]
_ROW_COST = 256  # cutting the innermost axis costs about as much as a halo of this many cells
_FIRST_HALO_SHARE = 1 / 8  # the first pass only reads its own halo, but computes the later ones'


class Scratch:
    """Memory that all of a call's blocks use in turn, since fresh pages would cost a fault each."""

    def __init__(self) -> None:
        self._buffers: list[Array] = []
        self._taken = 0

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if self._taken == len(self._buffers):
            self._buffers.append(np.empty(size, np.uint8))
        elif len(self._buffers[self._taken]) < size:
            self._buffers[self._taken] = np.empty(size, np.uint8)
        self._taken += 1
        return np.ndarray(shape, dtype, self._buffers[self._taken - 1])

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """The arrays that are taken within this are free again after it."""
        taken = self._taken
        yield
        self._taken = taken


def cut(
    shape: Sequence[int], strides: Sequence[int], taps: Sequence[int], cells: int
) -> Iterator[Block]:
    """Blocks of up to about `cells`, which keep their halos thin and their rows long.

    No block is shorter than a window, so a mirror at its edge reads only the block's own input.
    """
    innermost = min(range(len(shape)), key=lambda axis: (shape[axis] == 1, abs(strides[axis])))
    first = next((axis for axis, count in enumerate(taps) if count > 1), None)
    counts = [1] * len(shape)

    def cost(axis: int) -> tuple[float, int]:
        halo = (taps[axis] - 1) * (_FIRST_HALO_SHARE if axis == first else 1)
        halo += _ROW_COST * (axis == innermost)
        return halo * counts[axis] / shape[axis], -abs(strides[axis])

    while math.prod(shape) > cells * math.prod(counts):
        divisible = [n for n, size in enumerate(shape) if size // (counts[n] + 1) >= taps[n]]
        if not divisible:
            break
        counts[min(divisible, key=cost)] += 1
    return itertools.product(*map(_parts, shape, counts))


def _parts(size: int, count: int) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(_bounds(size, count))))


def _bounds(size: int, count: int) -> list[int]:
    """The longer parts come first, so that there are few kinds of block to plan for."""
    length, longer = divmod(size, count)
    return [n * length + min(n, longer) for n in range(count + 1)]


def read(
    x: Array, windows: Sequence[Window], block: Block, empty: Callable[..., Array]
) -> tuple[Array, tuple[Window, ...]]:
    """The input of a block, and its windows with the padding that is left to add.

    It is a view, unless it wraps round an axis that was cut.
    """
    runs, kept = [], []  # for each axis, the ranges of x that follow one another
    for size, window, part in zip(x.shape, windows, block, strict=True):
        start = part.start - window.before
        stop = part.stop - window.before + window.taps - 1
        before, after = max(-start, 0), max(stop - size, 0)
        pieces = [range(start + before, stop - after)]
        if window.mode == "circular" and part.stop - part.start < window.outputs(size):
            pieces = list(filter(None, [range(size - before, size), *pieces, range(after)]))
            before = after = 0
        runs.append(pieces)
        kept.append(Window(window.taps, before, after, window.mode))
    if all(len(pieces) == 1 for pieces in runs):
        return x[tuple([slice(run.start, run.stop) for (run,) in runs])], tuple(kept)
    gathered = empty(tuple(sum(map(len, pieces)) for pieces in runs), x.dtype)
    for places in itertools.product(*map(_moves, runs)):
        source, target = zip(*places, strict=True)
        gathered[target] = x[source]
    return gathered, tuple(kept)


def _moves(runs: list[range]) -> Iterator[tuple[slice, slice]]:
    """Where each run is, and where it goes when they are put end to end."""
    done = 0
    for run in runs:
        yield slice(run.start, run.stop), slice(done, done + len(run))
        done += len(run)
