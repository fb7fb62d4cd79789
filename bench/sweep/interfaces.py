"""Random convolutions through plans, on tensors, and on arrays that need converting."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..harness import figures
from ..hot_loops import jitted_repeat, repeat
from ..peers import engines
from ..peers.engines import ENGINES, require
from ..problems import convolutions
from ..problems.workloads import Workload
from . import Suite

_STEPS = 20  # in each timed call of a loop
# Each way in: the most values in x, and the types that it is drawn with.
_WAYS = {
    "plan": (10**7, ("float32", "float32", "float64")),
    "njit": (10**4, ("float32", "float32", "float64")),  # one thread, so for small arrays
    "tensor": (10**7, ("float32", "float32", "float32", "float64")),
    "list": (10**4, ("float64",)),
    "swapped": (10**7, ("float32", "float32", "float64", "int16")),
    "integer": (10**7, ("uint8", "uint16", "int16", "int32", "int64")),
}


@dataclasses.dataclass(frozen=True)
class Call(Workload):
    way: str = ""


def _problems(seed: int) -> Iterator[Call]:
    draw, works = convolutions.Draw(seed), convolutions.problems(seed)
    for way in itertools.cycle(_WAYS):
        most, dtypes = _WAYS[way]
        most = min(most, draw.one(2000, 10**5, 10**7))
        work = next(work for work in works if math.prod(work.x) <= most and work.flops < 1e9)
        changes = {"dtype": draw.choice(dtypes), "view": None, "way": way}
        yield Call(**dataclasses.asdict(work) | changes)


def _on_tensors(engine: str, work: Call, x: Any, *weights: Any) -> Callable[[], Any]:
    import torch

    tensor = torch.from_numpy(work.to_nchw(x))  # channels-last, if the layout is NHWC
    if engine == "torch":
        run = engines.torch_function(work, *weights)
    elif engine in engines.OURS:
        tensors = (None if array is None else torch.from_numpy(array) for array in weights)
        run = ENGINES[engine](dataclasses.replace(work, layout="NCHW"), *tensors)
    else:
        on_arrays = ENGINES[engine](work, *weights)
        return lambda: torch.from_numpy(work.to_nchw(on_arrays(work.from_nchw(tensor.numpy()))))
    return functools.partial(run, tensor)


def _call(engine: str, work: Call) -> Callable[[], Any]:
    x, weight, bias = work.arrays()
    if work.way == "tensor":
        return _on_tensors(engine, work, x, weight, bias)
    run: Any = ENGINES[engine](work, weight, bias)
    if work.way in ("plan", "njit"):
        require(engine != "conv2d", "a layer")
        steps = _STEPS if work.way == "njit" else 1
        if engine != "layer":
            return functools.partial(repeat, lambda x, _: run(x), x, None, steps)
        loop = jitted_repeat if work.way == "njit" else repeat
        return functools.partial(loop, run.plan(x.shape, x.dtype), x, run(x), steps)
    given = x.tolist() if work.way == "list" else x
    given = x.astype(x.dtype.newbyteorder()) if work.way == "swapped" else given
    if engine in engines.OURS or (work.way == "integer" and x.itemsize <= 2):
        return functools.partial(run, given)
    dtype = work.out_dtype if work.way == "integer" else x.dtype
    run = ENGINES[engine](dataclasses.replace(work, dtype=dtype.name), weight, bias)
    return lambda: run(np.asarray(given, dtype))


SUITE = Suite(
    _problems,
    _call,
    {engine: engines.RIVALS[engine] for engine in ("conv2d", "layer")},
    tolerance=lambda work: 1e-3,
    page="docs/arrays.md",
    count=84,
    titles=figures.TITLES | {"layer": "layer or plan"},
    listed=["layer"],
    family=lambda work: work.way,
)
