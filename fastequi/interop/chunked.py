"""Apply a windowed function to a Dask array lazily, exchanging halos between its chunks.

Importing this module imports Dask, so import it only once a Dask array has been seen.
"""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

try:
    import dask.array
    from dask.base import tokenize
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import DataNode, Task, TaskRef
except ImportError as error:
    raise ImportError("Dask arrays need a recent Dask: pip install 'fastequi[dask]'") from error

from ..cpu.engine import threads
from ..kernels.rules import padding
from ..problem.arrays import Spec
from ..problem.dtypes import DType
from ..problem.geometry import Slide, arrangement
from ..problem.meaning import refuse_meaning
from ..problem.options import Layout, layouts

# Pieces smaller than this share of their chunk are cut where the chunk lives, all in one task, so
# that its neighbours neither fetch it whole nor keep it in memory.
_EDGE_SHARE = 1 / 8


class Block(NamedTuple):
    """What a windowed function must know about the block that it is given.

    The slides' `before` and `after` are the padding that is still to be added. The function adds
    it, because it alone knows what a fill means: 0.5 does not fit in a block of bytes.
    """

    slides: tuple[Slide, ...]
    groups: range  # which of the array's channel groups the block holds
    layout: Layout  # never None, since a narrow block may look like a photo

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        return tuple((slide.before, slide.after) for slide in self.slides)


class _Run(NamedTuple):
    """Evenly spaced cells of one input chunk, along one axis."""

    chunk: int
    first: int
    step: int  # 1, -1 in a mirror, or 0 for a repeated cell
    cells: int

    @property
    def source(self) -> slice:
        stop = self.first + self.step * self.cells if self.step else self.first + 1
        return slice(self.first, stop if stop >= 0 else None, self.step or 1)


class _Part(NamedTuple):
    """One output chunk along one axis, and the input that it reads."""

    outputs: int
    runs: list[_Run]
    description: Any  # its part of `Block`
    dropped: int = 0  # outputs of the function that come before its own


def describe_input(x: Any, out: Any = None, stream: Any = None) -> Spec:
    """Check a Dask array, and the arguments that cannot go with one."""
    if not isinstance(x, dask.array.Array):
        raise TypeError(f"x must be an array, got a Dask {type(x).__name__}")
    if dask.config.get("array.query-planning", None):
        raise ValueError("Dask's array.query-planning takes no task graphs; set it to False")
    if out is not None:
        raise TypeError("out cannot be used with a Dask array; call .store(out) on the result")
    if stream is not None:
        raise ValueError(f"stream={stream!r} cannot be used with a Dask array; leave it out")
    refuse_meaning("x", x)
    if any(map(math.isnan, x.shape)):
        raise ValueError(f"x has the unknown shape {x.shape}; call x.compute_chunk_sizes() first")
    return Spec(x.shape, x.dtype)


def map_windows(
    function: Callable[[Any, Block], Any],
    x: Any,
    slides: tuple[Slide, ...],
    layout: Layout | None,
    dtype: DType,
    group_inputs: int = 1,
    group_outputs: int = 1,
    name: str = "windows",
) -> Any:
    """The lazy result of `function(array, block)` on every block of `x`.

    Each output must depend only on its own window, within its own group of channels. A slide's
    padding may be negative, which crops. `function` must be picklable, and runs on one thread.
    """
    rank, extra = len(slides), max(0, x.ndim - len(slides) - 2)
    order = *[0] * extra, *arrangement(x.ndim - extra, layout, rank).order
    parts = [
        list(_window_parts(chunks, slides[axis - 2]))
        if axis > 1
        else list(_channel_parts(chunks, group_inputs, group_outputs))
        if axis
        else [_Part(size, [_Run(i, 0, 1, size)], None) for i, size in enumerate(chunks)]
        for axis, chunks in zip(order, x.chunks, strict=True)
    ]
    # As text, since Dask would pickle each of these several times.
    token = tokenize(function, x.name, repr((slides, layout, dtype, group_inputs, group_outputs)))
    name, halo, shared = f"{name}-{token}", f"halo-{token}", f"function-{token}"
    graph: dict[Any, Any] = {shared: DataNode(shared, function)}  # weights travel once a worker
    edges: dict[tuple[int, ...], list[Any]] = defaultdict(list)  # what to cut from each chunk

    for numbered in itertools.product(*map(enumerate, parts)):
        index, chosen = zip(*numbered, strict=True)
        told = {axis: part.description for axis, part in zip(order, chosen, strict=True)}
        inputs, sources = [], []
        source: Any
        for runs in itertools.product(*(part.runs for part in chosen)):
            chunk = tuple(run.chunk for run in runs)
            size = math.prod(sizes[i] for sizes, i in zip(x.chunks, chunk, strict=True))
            origin, source = x.name, tuple(run.source for run in runs)
            if math.prod(run.cells for run in runs) < _EDGE_SHARE * size:
                edges[chunk].append(source)
                origin, source = halo, len(edges[chunk]) - 1
            inputs.append(TaskRef((origin, *chunk)))
            sources.append(source)
        block = Block(
            tuple(told[2 + n] for n in range(rank)),
            told.get(1, range(1)),
            layout or layouts(rank)[0],
        )
        recipe = _Recipe(
            block,
            sources,
            [[run.cells for run in part.runs] for part in chosen],
            tuple(slice(part.dropped, part.dropped + part.outputs) for part in chosen),
        )
        key = (name, *index)
        graph[key] = Task(key, _apply, TaskRef(shared), recipe, *inputs)
    for chunk, sources in edges.items():
        graph[halo, *chunk] = Task((halo, *chunk), _cut, TaskRef((x.name, *chunk)), sources)

    return dask.array.Array(
        HighLevelGraph.from_collections(name, graph, [x]),
        name,
        tuple(tuple(part.outputs for part in axis) for axis in parts),
        meta=np.empty_like(x._meta, dtype),
    )


def _channel_parts(chunks: Sequence[int], inputs: int, outputs: int) -> Iterator[_Part]:
    """Keep the chunks, except that none may divide a group."""
    starts = [0, *itertools.accumulate(chunks)]
    for first, stop in itertools.pairwise(sorted({start // inputs for start in starts})):
        runs = _runs(range(first * inputs, stop * inputs), starts, padding.CONSTANT)
        yield _Part((stop - first) * outputs, runs, range(first, stop))


def _window_parts(chunks: Sequence[int], slide: Slide) -> Iterator[_Part]:
    """Follow the input's chunks, so that regular ones stay regular, as Zarr needs them."""
    if len(chunks) == 1 and min(slide.before, slide.after) >= 0:
        yield _Part(slide.outputs, [_Run(0, 0, 1, slide.size)], slide)
        return
    starts, done = [0, *itertools.accumulate(chunks)], 0
    sizes = itertools.chain(filter(None, chunks[:-1]), itertools.repeat(max(chunks)))
    while done < slide.outputs:
        outputs = min(-(-next(sizes) // slide.stride), slide.outputs - done)
        first = done * slide.stride - slide.before
        read = range(first, first + (outputs - 1) * slide.stride + slide.span)
        fills = [border.mode == "constant" for border in slide.borders]
        kept = range(
            max(read.start, 0) if fills[0] else read.start,
            min(read.stop, slide.size) if fills[1] else read.stop,
        )
        before, after, dropped = kept.start - read.start, read.stop - kept.stop, 0
        if not kept and first < 0:  # all fill, but an array needs a cell, whose outputs are dropped
            kept, before, after = range(1), len(read), 0
        elif not kept:
            kept, before, after, dropped = range(1), 0, slide.stride - 1 + len(read), 1
        runs = _runs(kept, starts, padding.mode_number(slide.mode))
        yield _Part(
            outputs, runs, slide._replace(size=len(kept), before=before, after=after), dropped
        )
        done += outputs


def _runs(positions: range, starts: Sequence[int], mode: int) -> list[_Run]:
    """Where padded positions read, along an axis whose chunks begin at `starts`."""
    runs: list[_Run] = []
    position = positions.start
    while position < positions.stop:
        index = padding.source_index(position, starts[-1], mode)
        chunk = bisect.bisect_right(starts, index) - 1
        cells = min(positions.stop, starts[chunk + 1]) - index if index == position else 1
        run = _Run(chunk, index - starts[chunk], 1, cells)
        if runs and runs[-1].chunk == chunk:
            last = runs[-1]
            step = last.step if last.cells > 1 else run.first - last.first
            follows = run.first == last.first + last.cells * step
            if follows and step in ((1,) if cells > 1 else (1, 0, -1)):
                run = runs.pop()._replace(step=step, cells=last.cells + cells)
        runs.append(run)
        position += cells
    return runs


def _cut(chunk: Any, sources: list[tuple[slice, ...]]) -> list[Any]:
    return [chunk[source].copy() for source in sources]  # views would keep the chunk in memory


class _Recipe(NamedTuple):
    block: Block
    sources: list[tuple[slice, ...] | int]  # each piece: a part of a chunk, or one of its edges
    cells: list[list[int]]  # the grid that the pieces fill, in C order
    kept: tuple[slice, ...]  # of the function's result


def _apply(function: Callable[[Any, Block], Any], recipe: _Recipe, *inputs: Any) -> Any:
    taken = [_checked(given[source]) for given, source in zip(inputs, recipe.sources, strict=True)]
    array, shape = taken[0], tuple(map(sum, recipe.cells))
    if len(taken) > 1 or array.shape != shape:
        array = np.empty_like(array, order="C", shape=shape)
        edges = (itertools.pairwise([0, *itertools.accumulate(cells)]) for cells in recipe.cells)
        for place, piece in zip(itertools.product(*edges), taken, strict=True):
            array[tuple(itertools.starmap(slice, place))] = piece
    return on_one_thread(function, array, recipe.block)[recipe.kept]


def map_samples(
    function: Callable[..., Any],
    x: Any,
    layout: Any,
    shape: Sequence[int],
    dtype: DType,
    *each: Any,
) -> Any:
    """The lazy result of `function(samples, *rows)`, for some whole NCHW samples at a time.

    `shape` is that of the NCHW result. `each` are arrays that have a row for each sample.
    """
    x = x.transpose(tuple(np.argsort(arrangement(x.ndim, layout).order)))[(None,) * (4 - x.ndim)]
    if x.numblocks[1:] != (1, 1, 1):
        x = x.map_blocks(_checked, meta=x._meta).rechunk(("auto", -1, -1, -1))
    rows = (dask.array.asarray(array).rechunk((x.chunks[0], -1))[:, None, None] for array in each)
    return dask.array.map_blocks(
        functools.partial(on_one_thread, function),
        x,
        *rows,
        chunks=(x.chunks[0], *((size,) for size in shape[1:])),
        meta=np.empty((0,) * 4, dtype),
    )


def on_one_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    with threads.single():  # Dask already runs a task on every core
        return function(*arguments)


def _checked(chunk: Any) -> Any:
    """A Dask array need not know what kind its chunks are, and joining them may hide it."""
    refuse_meaning("x", chunk)
    return chunk
