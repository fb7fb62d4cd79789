"""The toolkit on Dask arrays. Importing this module imports Dask."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import chunked, geometry, threads
from ..arrays import NUMPY, Array
from ..cpu.planes import PlaneJobs
from ..kernels.reductions import PEAKS, STATE_WORDS
from ..options import Options, Pair
from ..problem import Problem, Spec
from . import operations
from .operations import Describer, Input, Operation, run

from dask import array as dask_array  # isort: skip (`chunked` says what to install)
from dask import core as dask_core  # isort: skip
from dask.base import tokenize  # isort: skip
from dask.highlevelgraph import HighLevelGraph  # isort: skip
from dask.task_spec import Task, TaskRef  # isort: skip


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
    return x if x.numblocks[1:] == (1, 1, 1) else x.rechunk(("auto", -1, -1, -1))


def apply(describer: Describer, x: Any, arguments: Any, shift: Array) -> Any:
    """`operations.apply`, for the pools and translation."""
    name, problem = described(describer, x, *arguments)
    if name.startswith("global"):
        return _reduced(name, problem, x)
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


def _reduced(name: str, problem: Problem, x: Any) -> Any:
    rank, options, dtype = x.ndim, problem.options, problem.out.dtype
    x = _four_axes(x, options.layout)
    x = x.rechunk({axis: tuple(filter(None, x.chunks[axis])) for axis in (1, 2, 3)})
    if x.numblocks[2:] != (1, 1) and not (options.device or "").startswith("cuda"):
        if name == "global average":
            mean = _chunked_mean(x.real, dtype) if dtype.kind != "c" else _complex_mean(x, dtype)
            return mean[(0,) * (4 - rank) + (..., 0, 0)]
        x = _pool_blocks(name, x, options.device, dtype)  # the largest of the largest
    x = x if x.numblocks[2:] == (1, 1) else x.rechunk(("auto", "auto", -1, -1))
    return _pool_blocks(name, x, options.device, dtype)[(0,) * (4 - rank) + (..., 0, 0)]


def _pool_blocks(name: str, x: Any, device: str | None, dtype: Any) -> Any:
    function = functools.partial(_pool_block, name, device)
    return _map(function, x, dtype=dtype, chunks=_one_pixel_each(x))


def _one_pixel_each(x: Any) -> Any:
    return *x.chunks[:2], (1,) * x.numblocks[2], (1,) * x.numblocks[3]


def _pool_block(name: str, device: str | None, x: Any) -> Any:
    return operations.apply(operations.whole_planes, x, "NCHW", device, name)[..., None, None]


def _complex_mean(x: Any, dtype: Any) -> Any:
    parts = (_chunked_mean(part, part.dtype) for part in (x.real, x.imag))
    return _map(_joined, *parts, dtype=dtype, chunks=(*x.chunks[:2], (1,), (1,)))


def _joined(real: Array, imaginary: Array) -> Array:
    return np.concatenate([real, imaginary], 3).view(np.result_type(real, 1j))


def _chunked_mean(x: Any, dtype: Any) -> Any:
    """The same bits as for the whole array, from two passes over its chunks."""
    area = math.prod(x.shape[2:])

    def states(stage: str, *operands: Any) -> Any:
        """(images, channels, row chunks, column chunks, words)"""
        return dask_array.blockwise(
            functools.partial(_on_one_thread, _stage, stage, area),
            "ncijw",
            *operands,
            new_axes={"w": STATE_WORDS} if stage == "peaks" else None,
            adjust_chunks={"i": 1, "j": 1},
            meta=np.empty((0,) * 5, np.int64),
        )

    peaks = states("peaks", x, "ncij").max((2, 3))
    sums = states("sums", _made_again(x, peaks), "ncij", peaks, "ncw").sum((2, 3))
    state = dask_array.where(np.isin(range(STATE_WORDS), PEAKS), peaks, sums)[:, :, None]
    function = functools.partial(_conclude, area, x.dtype)
    return _map(function, state, dtype=dtype, chunks=(*x.chunks[:2], (1,), (1,)))


def _made_again(x: Any, after: Any) -> Any:
    """`x` from tasks of its own that wait for `after`, so that no chunk waits in memory.

    `dask.graph_manipulation.bind` is meant for this, but its copies read the original tasks.
    """
    token, nodes = tokenize(x, after), dict(x.__dask_graph__())
    name, gate = f"again-{token}", f"gate-{token}"
    needs = {key: list(dask_core.get_dependencies(nodes, key)) for key in nodes}
    keys = {  # all but the data, and the futures, which name themselves
        key: (f"{name}-step", number)
        for number, (key, node) in enumerate(nodes.items())
        if (needs[key] or dask_core.istask(node)) and key not in needs[key]
    }
    ends = (TaskRef((after.name, *index)) for index in np.ndindex(after.numblocks))
    graph: dict[Any, Any] = {gate: Task(gate, _first, None, *ends)}
    for key, new in keys.items():
        inputs = [TaskRef(keys.get(old, old)) for old in needs[key]]
        wait = None if any(old in keys for old in needs[key]) else TaskRef(gate)
        graph[new] = Task(new, functools.partial(_redo, key, nodes[key], needs[key]), wait, *inputs)
    for index in np.ndindex(x.numblocks):
        key = (x.name, *index)
        graph[name, *index] = Task((name, *index), _first, TaskRef(keys.get(key, key)))
    layers = HighLevelGraph.from_collections(name, graph, [x, after])
    return dask_array.Array(layers, name, x.chunks, meta=x._meta)


def _redo(key: Any, node: Any, needs: list[Any], _: Any, *inputs: Any) -> Any:
    return dask_core.get({key: node}, [key], dict(zip(needs, inputs, strict=True)))[0]


def _first(value: Any, *_: Any) -> Any:
    return value


@functools.lru_cache(64)
def _stage_job(stage: str, area: int, x: Spec) -> Any:
    name, problem = operations.whole_planes(Input(x, False), "NCHW", None, "global average")
    return PlaneJobs(name, problem, 1, area).job(stage, "exchange")


def _run_stage(stage: str, area: int, x: Array, state: Array | None) -> tuple[Array, Array]:
    """States are (images, channels, words) here, and (1, words, images, channels) in a job."""
    states = np.zeros((1, STATE_WORDS, *x.shape[:2]), np.int64)
    if state is not None:
        states[0] = state.transpose(2, 0, 1)
    result = run(_stage_job(stage, area, Spec(x.shape, x.dtype, x.strides)), x, NUMPY, states)
    return states[0].transpose(1, 2, 0), result


def _stage(stage: str, area: int, x: Array, state: Array | None = None) -> Array:
    state = None if state is None else state.reshape(*x.shape[:2], STATE_WORDS)
    return _run_stage(stage, area, np.asarray(x), state)[0][:, :, None, None]


def _conclude(area: int, dtype: Any, state: Array) -> Array:
    unread = np.empty((*state.shape[:2], 1, 1), dtype)
    return _run_stage("conclude", area, unread, state[:, :, 0])[1][..., None, None]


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
