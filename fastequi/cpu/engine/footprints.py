"""The cache lines that a block touches, for prefetching."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...kernels.cpu.engine.blocks import Extent
from ...kernels.cpu.engine.prefetch import Ahead, Footprint
from ...kernels.cpu.engine.records import Tables
from ...kernels.cpu.engine.target import L2_BYTES, LAST_CACHE_BYTES, LINE_BYTES
from ...problem.arrays import View
from ...problem.convolution import Problem
from ...problem.geometry import Slide, ceil_div
from .blocking import Blocking

_NOTHING = Footprint(0, 0, 0)


def _positions(slide: Slide, outputs: int) -> NDArray[np.int64]:
    """The padded positions that a block at output 0 reads along one axis."""
    positions, taps = slide.stride * np.arange(outputs) - slide.before, 1
    while more := min(taps, slide.taps - taps):  # doubling, since a table of all pairs can be vast
        positions, taps = np.union1d(positions, positions + more * slide.dilation), taps + more
    return positions if outputs < slide.outputs else np.unique(positions.clip(0, slide.size - 1))


def _footprint(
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


def ahead(
    tables: Tables,
    problem: Problem,
    blocking: Blocking,
    tiles: float,
    revisits_out: bool = True,
) -> Ahead:
    """What a task of about `tiles` tiles prefetches: the arrays that outgrow the caches."""
    x, out, block, parts = problem.x, problem.out, blocking.block, 1 + problem.types.is_complex
    channels, across = x.shape.channels // problem.groups, out.strides.channels // parts
    steps = x.strides.rows * problem.rows.stride, x.strides.columns * problem.columns.stride
    x_step = Extent(0, x.strides.images, channels * x.strides.channels, *steps)
    out_step = Extent(across, out.strides.images, problem.outputs * across, *out.strides[2:])

    count, of_x, of_out = 0, _NOTHING, _NOTHING
    if is_cold(x, blocking.threads):
        indices = [np.arange(block.images), np.arange(block.groups * channels)]
        indices += map(_positions, problem.slides, block[3:])
        count, of_x = 1, _footprint(tables, indices, x.strides, tiles)
    if is_cold(out, blocking.threads) and (revisits_out or stalls_stores(out)):
        shape = block.images, block.groups * block.outputs // parts, block.rows, block.columns
        count, of_out = 2, _footprint(tables, [*map(np.arange, shape)], out.strides, tiles)
    return Ahead(count, of_x, of_out, not revisits_out, x_step, out_step)


def is_far(array: View) -> bool:
    """Whether it outgrows every cache."""
    return _bytes(array) > LAST_CACHE_BYTES


def stalls_stores(out: View) -> bool:
    """Whether even stores that are made once need a prefetch. The chip buffers the others."""
    return out.is_interleaved and is_far(out)


def _bytes(array: View) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def is_cold(array: View, threads: int) -> bool:
    return _bytes(array) > 2 * L2_BYTES * threads


def reads(problem: Problem, block: Extent) -> tuple[int, ...]:
    """The extent of x under a block."""
    slides = zip(block[3:], problem.slides, strict=True)
    reach = (min((n - 1) * s.stride + s.span, s.size) for n, s in slides)
    return block.images, block.groups * problem.x.shape.channels // problem.groups, *reach


def run_cycles(problem: Problem, block: Extent) -> float:
    """The time lost where a block starts each run of consecutive bytes, in x and in out."""
    outputs = block.groups * block.outputs // (1 + problem.types.is_complex)
    writes = block.images, outputs, *block[3:]
    return _run_cycles(problem.x, reads(problem, block)) + 2 * _run_cycles(problem.out, writes)


def _run_cycles(array: View, extent: tuple[int, ...]) -> float:
    axes, cycles = _fastest_first(array)
    runs, is_whole = 1, True
    for axis in axes:
        runs *= 1 if is_whole else min(extent[axis], array.shape[axis])
        is_whole &= extent[axis] >= array.shape[axis]
    return runs * cycles


@functools.lru_cache(16)
def _fastest_first(array: View) -> tuple[list[int], float]:
    """An array's axes, and what a run costs at its likely distance from the core."""
    size = _bytes(array)
    cycles = 4 if size < L2_BYTES else 12 if size < LAST_CACHE_BYTES else 60
    return sorted(range(4), key=lambda axis: abs(array.strides[axis])), cycles
