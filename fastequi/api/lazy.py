"""The toolkit on Dask arrays. Importing this module imports Dask."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..cpu.engine import threads
from ..interop import chunked
from ..problem import geometry
from ..problem.arrays import Array
from ..problem.convolution import Problem
from ..problem.meaning import refuse_meaning
from ..problem.options import Options, Pair
from . import lazy_planes, operations
from .operations import Describer, Input, Operation

from dask import array as dask_array  # isort: skip (`chunked` says what to install)


def described(describer: Describer, x: Any, *arguments: Any) -> Operation:
    return describer(Input(chunked.describe_input(x), False), *arguments)


def _on_one_thread(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with threads.single():  # Dask already runs a task on every core
        return function(*arguments, **keywords)


def _map(function: Callable[..., Any], *arrays: Any, dtype: Any, chunks: Any) -> Any:
    """`map_blocks` on arrays of four axes."""
    meta = np.empty((0,) * 4, dtype)
    task = functools.partial(_on_one_thread, function)
    return dask_array.map_blocks(task, *arrays, chunks=chunks, meta=meta)


def _four_axes(x: Any, layout: Any) -> Any:
    """`x` as (images, channels, rows, columns)."""
    order = geometry.arrangement(x.ndim, layout).order
    return x.transpose(tuple(np.argsort(order)))[(None,) * (4 - x.ndim)]


def _own_axes(y: Any, rank: int, layout: Any) -> Any:
    order = geometry.arrangement(rank, layout).order
    return y[(0,) * (4 - rank)].transpose([axis - (4 - rank) for axis in order])


def _whole_samples(x: Any, layout: Any) -> Any:
    x = _four_axes(x, layout)
    if x.numblocks[1:] == (1, 1, 1):
        return x
    return x.map_blocks(_checked_chunk, meta=x._meta).rechunk(("auto", -1, -1, -1))


def _checked_chunk(chunk: Any) -> Any:
    refuse_meaning("x", chunk)  # joining it to others may drop what it carries
    return chunk


def apply(describer: Describer, x: Any, arguments: Any, shift: Array) -> Any:
    """`operations.apply`, for the pools and translation."""
    name, problem = described(describer, x, *arguments)
    if name.startswith("global"):
        return lazy_planes.reduced(name, problem, x)
    slides = [problem.rows, problem.columns]
    for axis, step in enumerate(shift.tolist() if name == "translate" else ()):
        size = slides[axis].size
        step = (step + size // 2) % size - size // 2 if slides[axis].mode == "circular" else step
        slides[axis] = slides[axis]._replace(before=step, after=-step)
    function, options = functools.partial(_window_block, name, problem.options), problem.options
    return chunked.map_windows(
        function, x, (slides[0], slides[1]), options.layout, problem.out.dtype, name=name
    )


def _window_block(name: str, options: Options, x: Any, block: chunked.Block) -> Any:
    local = options._replace(padding=block.padding, layout=block.layout)
    return operations.apply(_windows, x, name, (block.rows.taps, block.columns.taps), local)


def _windows(x: Input, name: str, window: Pair, options: Options) -> Operation:
    describe = operations.averaging if name == "average" else operations.selecting
    return Operation(name, describe(x, window, options))


def resample(function: Callable[..., Any], problem: Problem, x: Any, phases: Any) -> Any:
    """`function(samples, their phases)`, a polyphase step, and the (N, 2) phases."""
    layout, rank = problem.options.layout, x.ndim
    x = _whole_samples(x, layout)
    phases = dask_array.broadcast_to(phases, (len(x), 2)).rechunk((x.chunks[0], -1))
    chunks = x.chunks[0], *((size,) for size in problem.out.shape[1:])
    y = _map(function, x, phases[:, None, None], dtype=problem.out.dtype, chunks=chunks)
    return _own_axes(y, rank, layout), phases


def strongest(function: Callable[[Any], Any], problem: Problem, x: Any) -> Any:
    """The phases that `function` chooses for whole samples, as (images, 1, 1, 2)."""
    x = _whole_samples(x, problem.options.layout)
    return _map(function, x, dtype=np.int64, chunks=(x.chunks[0], (1,), (1,), (2,)))[:, 0, 0]


def locally_connected(
    describer: Describer, x: Any, arguments: Any, prepare: Callable[..., Any], *weights: Any
) -> Any:
    """Each task takes whole samples, which are smaller than the weights."""
    problem = described(describer, x, *arguments).problem
    x, layout = _whole_samples(x, problem.options.layout), problem.options.layout
    arrays = tuple(array.copy() for array in prepare(problem, *weights))
    local = (*arguments[:-2], "NCHW", problem.options.device)
    function = functools.partial(_local_block, describer, local, arrays)
    chunks = x.chunks[0], *((size,) for size in problem.out.shape[1:])
    y = _map(function, x, dtype=problem.out.dtype, chunks=chunks)
    return _own_axes(y, len(problem.out_shape), layout)


def _local_block(describer: Describer, arguments: Any, arrays: Any, x: Any) -> Any:
    return operations.apply(describer, x, *arguments, weights=arrays)
