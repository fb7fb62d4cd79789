"""The global pools on Dask arrays, with the same bits as for the whole array."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import dask.array
import dask.core
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from ..interop.arrays import as_array
from ..interop.chunked import on_one_thread
from ..kernels.cpu.toolkit.planes import ADD_STEPS, CONCLUDE, FIND_PEAKS, SHARED_WORDS
from ..kernels.rules.reductions import SUMS
from ..problem import geometry
from ..problem.arrays import Array
from ..problem.convolution import Problem
from ..problem.dtypes import DType
from ..program import toolkit
from .calls import operation

_pooling, _mean_stage = operation(toolkit.global_pool), operation(toolkit.mean_stage)
Graph = dict[Any, Any]


def reduced(name: str, problem: Problem, x: Any) -> Any:
    """Dask's own reductions take longer to build a graph than a small one takes to run."""
    layout, device = problem.options.layout or "NCHW", problem.options.device
    arranged = geometry.arrangement(x.ndim, layout)
    if (device or "").startswith("cuda") and arranged.spread(x.numblocks, 1)[2:] != (1, 1):
        x = x.rechunk(arranged.pick(("auto", "auto", -1, -1)))  # type: ignore[arg-type]
    sizes = dict(zip(arranged.order, x.chunks, strict=True))
    images, channels, rows, columns = (sizes.get(axis, (1,)) for axis in range(4))
    token, kept = tokenize(name, x, layout, device), slice(4 - x.ndim, 2)
    result = f"{name.replace(' ', '-')}-{token}"

    # Each chunk of the result, and the chunks of x that hold its planes.
    pieces = {
        (result, *[image, number][kept]): [
            (x.name, *arranged.pick((image, channel, *place)))
            for place in itertools.product(_filled(rows), _filled(columns))
        ]
        for image in range(len(images))
        for number, channel in enumerate(_filled(channels))
    }
    pool = functools.partial(_pool, name, layout, device)
    graph: Graph = {}
    if all(len(chunks) == 1 for chunks in pieces.values()):
        graph = {key: Task(key, pool, TaskRef(chunks[0])) for key, chunks in pieces.items()}
    elif name == "global max":
        for key, chunks in pieces.items():
            _gather(graph, key, _largest, pool, chunks)
    else:
        graph = _mean(problem, x, pieces, token)
    layers = HighLevelGraph.from_collections(result, graph, [x])
    meta = np.empty((0,) * (x.ndim - 2), problem.out.dtype)
    return dask.array.Array(
        layers, result, (images, tuple(filter(None, channels)))[kept], meta=meta
    )


def _filled(chunks: Any) -> list[int]:
    return [index for index, size in enumerate(chunks) if size]


def _gather(
    graph: Graph, key: Any, merge: Callable[..., Any], each: Any, chunks: list[Any], *shared: Any
) -> None:
    """Add `merge(each(chunk, *shared) for chunk in chunks)` to the graph."""
    parts = [(f"part-{key[0]}", *key[1:], number) for number in range(len(chunks))]
    for part, chunk in zip(parts, chunks, strict=True):
        graph[part] = Task(part, each, *map(TaskRef, (chunk, *shared)))
    graph[key] = Task(key, merge, *map(TaskRef, parts))


def _pool(name: str, layout: str, device: str | None, x: Any) -> Any:
    return on_one_thread(_pooling(name, layout, device).call, (as_array("x", x),))


def _largest(*maxima: Array) -> Any:
    return _pool("global max", "NCHW", None, np.stack(maxima, -1)[..., None])


def _mean(problem: Problem, x: Any, pieces: dict[Any, list[Any]], token: str) -> Graph:
    """A pass over the chunks for the planes' peaks, and then one for their sums."""
    area, layout = math.prod(problem.x.shape[2:]), problem.options.layout or "NCHW"
    find, add = (functools.partial(_states, s, area, layout) for s in (FIND_PEAKS, ADD_STEPS))
    conclude = functools.partial(_conclude, area, x.dtype, problem.out.dtype, x.ndim)
    peaks = {key: (f"peaks-{token}", *key[1:]) for key in pieces}
    graph, renamed = _made_again(x, list(peaks.values()), token)
    for key, chunks in pieces.items():
        _gather(graph, peaks[key], _merge, find, chunks)
        _gather(graph, key, conclude, add, [renamed.get(c, c) for c in chunks], peaks[key])
    return graph


def _parts(x: Array) -> list[Array]:
    return [x.real, x.imag] if x.dtype.kind == "c" else [x]


def _states(stage: int, area: int, layout: Any, x: Any, peaks: Array | None = None) -> Array:
    """A chunk's (parts, words, images, channels) states after one stage."""
    parts = _parts(as_array("x", x))
    shape = len(parts), SHARED_WORDS, *geometry.arrangement(x.ndim, layout).spread(x.shape, 1)[:2]
    states = np.zeros(shape, np.int64) if peaks is None else peaks.copy()
    for part, state in zip(parts, states, strict=True):
        _mean_stage(stage, area, layout).call((part, state))
    return states


def _merge(*states: Array) -> Array:
    """The states of whole planes, from those of their pieces."""
    total: Array = np.max(states, 0)
    total[:, SUMS] = np.sum(states, 0)[:, SUMS]
    return total


def _conclude(area: int, x_type: DType, dtype: DType, rank: int, *states: Array) -> Array:
    total = _merge(*states)
    unread, mean = np.empty((*total.shape[2:], 1, 1), x_type).real, np.empty(total.shape[2:], dtype)
    for part, state in zip(_parts(mean), total, strict=True):
        part[...] = _mean_stage(CONCLUDE, area, "NCHW").call((unread, state))
    return mean.reshape(mean.shape[4 - rank :])


def _made_again(x: Any, after: list[Any], token: str) -> tuple[Graph, dict[Any, Any]]:
    """Copies of x's tasks that wait for `after`, so that no chunk waits in memory, and their keys.

    `dask.graph_manipulation.bind` is meant for this, but its copies read the original tasks.
    """
    nodes, gate = dict(x.__dask_graph__()), f"gate-{token}"
    needs = {key: list(dask.core.get_dependencies(nodes, key)) for key in nodes}
    keys = {  # all but the data, and the futures, which name themselves
        key: (f"again-{token}", number)
        for number, (key, node) in enumerate(nodes.items())
        if (needs[key] or dask.core.istask(node)) and key not in needs[key]
    }
    graph: Graph = {gate: Task(gate, _nothing, *map(TaskRef, after))}
    for key, new in keys.items():
        inputs = [TaskRef(keys.get(old, old)) for old in needs[key]]
        wait = None if any(old in keys for old in needs[key]) else TaskRef(gate)
        graph[new] = Task(new, functools.partial(_redo, key, nodes[key], needs[key]), wait, *inputs)
    return graph, keys


def _redo(key: Any, node: Any, needs: list[Any], _: Any, *inputs: Any) -> Any:
    return dask.core.get({key: node}, [key], dict(zip(needs, inputs, strict=True)))[0]


def _nothing(*_: Any) -> None:
    return None
