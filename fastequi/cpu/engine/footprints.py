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
from ..costs import Counts
from .blocking import Blocking

_NOTHING = Footprint(0, 0, 0)
NOTHING_AHEAD = Ahead(0, _NOTHING, _NOTHING, False, *[Extent(0, 0, 0, 0, 0)] * 2)


def _distinct(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """`np.unique`, which takes several times as long on values that are nearly in order."""
    values = np.sort(values, None, "stable")
    return values[np.append(True, values[1:] != values[:-1])]


def _positions(slide: Slide, outputs: int) -> NDArray[np.int64]:
    """The padded positions that a block at output 0 reads along one axis."""
    positions = np.arange((outputs - 1) * slide.stride + slide.span)
    if len(positions) > outputs * slide.taps:  # strides or dilation leave gaps
        taps = positions[: slide.span : slide.dilation]
        positions = np.add.outer(slide.stride * np.arange(outputs), taps)
    positions = positions - slide.before
    return _distinct(positions if outputs < slide.outputs else positions.clip(0, slide.size - 1))


def _footprint(
    tables: Tables, indices: Sequence[NDArray[np.int64]], strides: Sequence[int], tiles: float
) -> Footprint:
    """The lines under these indices on each axis, to be fetched over about `tiles` tiles."""
    axes = [np.sort(index * stride) for index, stride in zip(indices, strides, strict=True)]
    *others, finest = sorted(axes, key=lambda a: -(a[1] - a[0]) if len(a) > 1 else -np.inf)
    # One offset for each line, and a line more, since the origin may lie anywhere in one.
    finest = _distinct(np.append(finest, finest[-1] + LINE_BYTES - 1) & -LINE_BYTES)
    lines = _distinct(functools.reduce(np.add.outer, [*others, finest]) & -LINE_BYTES)
    first = tables.add(lines)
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
    if is_cold(x, blocking.threads) and not x.depth:
        indices = [np.arange(block.images), np.arange(block.groups * channels)]
        indices += map(_positions, problem.slides, block[3:])
        count, of_x = 1, _footprint(tables, indices, x.strides, tiles)
    if is_cold(out, blocking.threads) and (revisits_out or stalls_stores(out)):
        shape = block.images, block.groups * block.outputs // parts, block.rows, block.columns
        count, of_out = 2, _footprint(tables, [*map(np.arange, shape)], out.strides, tiles)
    return Ahead(
        streams=count,
        x=of_x,
        out=of_out,
        out_is_next=not revisits_out,
        x_step=x_step,
        out_step=out_step,
    )


def bytes_of(array: View) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def is_cold(array: View, threads: int) -> bool:
    return bytes_of(array) > 2 * L2_BYTES * threads


def stalls_stores(out: View) -> bool:
    """Whether even stores that are made once need a prefetch. The chip buffers the others."""
    return out.is_interleaved and bytes_of(out) > LAST_CACHE_BYTES


def reads(problem: Problem, block: Extent) -> tuple[int, ...]:
    """The extent of x under a block, without the rows that a stride leaves out."""
    rows, columns = problem.slides
    height = min((block.rows - 1) * rows.stride + rows.span, block.rows * rows.taps, rows.size)
    width = min((block.columns - 1) * columns.stride + columns.span, columns.size)
    return block.images, block.groups * problem.x.shape.channels // problem.groups, height, width


def inner_share(slide: Slide, outputs: int) -> float:
    """Of the blocks along an axis, those that read no padding."""
    edges = sum(ceil_div(cells, outputs * slide.stride) for cells in (slide.before, slide.after))
    return max(0, 1 - edges / ceil_div(slide.outputs, outputs))


def runs(array: View, extent: tuple[int, ...]) -> tuple[int, int]:
    """How many runs of neighbouring cache lines a part of an array has, and the bytes of each."""
    count, run_bytes = 1, array.dtype.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), extent, strict=True)):
        if stride < run_bytes + LINE_BYTES:
            run_bytes += stride * (length - 1)
        else:
            count *= length
    return count, run_bytes + LINE_BYTES // 2  # a run's ends use only part of their lines


def count_pass(counts: Counts, array: View, shape: Sequence[int]) -> None:
    """Count the memory traffic of one pass over a part of an array."""
    count, run_bytes = runs(array, tuple(map(min, shape, array.shape)))
    counts.touch(count * run_bytes, bytes_of(array), count)
