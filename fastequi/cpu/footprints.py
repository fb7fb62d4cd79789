"""The cache lines that a block touches, for prefetching."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..kernels.cpu.ahead import Footprint
from ..kernels.cpu.records import Tables
from ..kernels.cpu.target import LINE_BYTES
from .blocking import ceil_div
from .staging import Line

NOTHING = Footprint(0, 0, 0)


def positions(line: Line) -> NDArray[np.int64]:
    """The padded positions that a block at output 0 reads along one axis."""
    ends = [*(run.cell for run in line.runs[1:]), line.cells]
    runs = [
        run.position + line.step * np.arange(end - run.cell)
        for run, end in zip(line.runs, ends, strict=True)
    ]
    return np.unique(np.concatenate(runs))


def footprint(
    tables: Tables, indices: Sequence[NDArray[np.int64]], strides: Sequence[int], tiles: float
) -> Footprint:
    """The lines under these indices on each axis, to be fetched over about `tiles` tiles."""
    axes = [np.sort(index * stride) for index, stride in zip(indices, strides, strict=True)]
    # One offset for each line, and a line more, since the origin may lie anywhere in one.
    *others, finest = sorted(axes, key=lambda a: -(a[1] - a[0]) if len(a) > 1 else -np.inf)
    finest = np.unique(np.append(finest, finest[-1] + LINE_BYTES - 1) // LINE_BYTES) * LINE_BYTES
    lines = np.unique(functools.reduce(np.add.outer, [*others, finest]) // LINE_BYTES)
    first = tables.add(lines * LINE_BYTES)
    return Footprint(first, first + 8 * len(lines), 8 * ceil_div(len(lines), max(1, int(tiles))))
