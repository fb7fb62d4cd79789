"""Random convolutions of a Dask array in memory, beside `map_overlap` with each peer.

Building the graph is timed too, and the result stays in chunks.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fastequi

from ..peers.engines import ENGINES, require
from ..problems import convolutions
from ..problems.workloads import Workload
from . import Suite

_BOUNDARIES = {"zeros": 0, "circular": "periodic", "symmetric": "reflect", "replicate": "nearest"}
_MOST_CHUNKS = 100


@dataclasses.dataclass(frozen=True)
class Chunked(Workload):
    chunks: tuple[int, int, int] = (0, 0, 0)  # images, rows and columns in each


def _problems(seed: int) -> Iterator[Chunked]:
    draw = convolutions.Draw(seed)
    for work in convolutions.problems(seed):
        chunks = (
            draw.one(1, work.x[0]),
            *draw.one(*[(draw.side(32, 2048),) * 2] * 3, draw.size(32, 2048)),
        )
        # map_overlap needs chunks that are whole strides, and no smaller than the halo.
        chunks = (
            chunks[0],
            *(n + -n % step for n, step in zip(chunks[1:], work.strides, strict=True)),
        )
        count = math.prod(
            -(-n // size) for n, size in zip(np.delete(work.x, 1), chunks, strict=True)
        )
        is_odd = all(span % 2 for span in work.spans)
        if is_odd and 2 <= count <= _MOST_CHUNKS and math.prod(work.x) > 1e5:
            changes = {
                "mode": work.mode if work.mode in _BOUNDARIES else "symmetric",
                "dtype": work.dtype if work.dtype in ("uint8", "float64") else "float32",
                "view": None,
            }
            yield Chunked(**dataclasses.asdict(work) | changes, chunks=chunks)


def _overlapped(engine: str, work: Chunked, x: Any, *weights: Any) -> Callable[[], Any]:
    """Each block is filtered as an image with zeros around it, and then its halo is cut off."""
    is_hopeless = engine == "ndimage" or (
        engine == "torch" and (work.dtype == "float64" or len(work.weight) == 2)
    )
    require(work.flops < 3e8 or not is_hopeless, "less work")
    axes, strides = ((1, 2) if work.layout == "NHWC" else (2, 3)), work.strides
    depths = [pad + -pad % step for pad, step in zip(work.pads, strides, strict=True)]
    for axis, depth in zip(axes, depths, strict=True):
        require(depth <= min(x.chunks[axis]), "larger chunks")

    @functools.cache
    def function(shape: tuple[int, int, int, int]) -> Any:
        block = dataclasses.replace(work, x=shape, mode="zeros")
        return ENGINES[engine](block, *weights)

    def filtered(block: Any) -> Any:
        y = work.to_nchw(function(work.to_nchw(block).shape)(block))
        rows, columns = (
            slice(d // s, -d // s or None) for d, s in zip(depths, strides, strict=True)
        )
        return work.from_nchw(y[:, :, rows, columns])

    filtered(np.asarray(x.blocks[0, 0, 0, 0]))  # so that `Unsupported` is raised now
    chunks = [(work.out[1],)] * 4
    chunks[0] = x.chunks[0]
    for axis, step in zip(axes, strides, strict=True):
        chunks[axis] = tuple(-(-size // step) for size in x.chunks[axis])
    options = {"chunks": tuple(chunks), "meta": np.empty((0,) * 4, work.out_dtype), "trim": False}
    depth = dict(zip(axes, depths, strict=True))
    return lambda: x.map_overlap(filtered, depth, _BOUNDARIES[work.mode], name=engine, **options)


def _call(engine: str, work: Chunked) -> Callable[[], Any]:
    import cv2
    import dask.array
    import torch

    torch.set_num_threads(1)  # Dask fills the cores
    cv2.setNumThreads(1)
    x, weight, bias = work.arrays()
    images, *size = work.chunks
    chunks = (images, *size, -1) if work.layout == "NHWC" else (images, -1, *size)
    x = dask.array.from_array(x, chunks, name=False).persist()
    if engine == "conv2d":
        return lambda: fastequi.conv2d(x, weight, bias, **work.options).persist()
    lazy = _overlapped(engine, work, x, weight, bias)
    return lambda: lazy().persist()


SUITE = Suite(
    _problems,
    _call,
    {"conv2d": ("torch", "opencv", "ndimage", "fft")},
    tolerance=lambda work: 1e-3,
    page="docs/dask.md",
    count=24,
    titles={"conv2d": "`conv2d`"},
    family=lambda work: work.name.rstrip("0123456789"),
)
