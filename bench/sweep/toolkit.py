"""The equivariance toolkit on NumPy arrays, tensors and Dask arrays."""

import functools
import operator
from typing import Any

import fastequi

from ..peers.engines import require
from ..peers.toolkit import PEERS, Timed
from ..problems.toolkit import Call, problems
from . import Suite

_IN_MEMORY = "torch", "numpy", "opencv", "scipy"


def _arguments(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """All but x and the layout."""
    mode = {} if call.mode == "zeros" else {"padding_mode": call.mode}
    match call.function:
        case "max_pool2d" | "avg_pool2d":
            return (call.kernel, call.strides, call.pads), mode
        case "blur_pool2d":
            return (call.kernel, call.stride, call.mode), {}
        case "translate":
            return (call.shift, call.mode), {}
        case "polyphase_downsample2d":
            return (call.stride,), {}
        case "polyphase_upsample2d":
            return (call.phases(), call.stride), {}
        case "locally_connected2d":
            return (call.local_weight(), None, call.stride, call.pads), mode
    return (), {}


def _ours(call: Call, x: Any, layout: str) -> Timed:
    arguments, keywords = _arguments(call)
    function = getattr(fastequi, call.function)
    run = functools.partial(function, x, *arguments, layout=layout, **keywords)
    if layout == "NCHW" or call.function.startswith("global"):
        return run
    if call.function == "polyphase_downsample2d":
        return lambda: (call.to_nchw((pair := run())[0]), pair[1])
    return lambda: call.to_nchw(run())


def _chunked(call: Call, x: Any) -> Any:
    import dask.array

    axis = 0 if len(x) >= call.chunks else 1 if call.layout == "NHWC" else 2
    chunks = dict.fromkeys(range(4), -1) | {axis: -(-x.shape[axis] // call.chunks)}
    return dask.array.from_array(x, chunks, name=False)


def _call(engine: str, call: Call) -> Timed:
    is_lazy = engine in ("dask", "dask.array")
    require(call.function in PEERS.get("dask.array" if is_lazy else engine, call.name), "a peer")
    require(call.chunks or not is_lazy, "chunks")
    x = call.image()
    if engine == "tensor":
        import torch

        return _ours(call, torch.from_numpy(call.to_nchw(x)), "NCHW")
    x = _chunked(call, x) if is_lazy else x
    run = PEERS[engine][call.function](call, x) if engine in PEERS else _ours(call, x, call.layout)
    return (lambda: run().compute()) if is_lazy else run


SUITE = Suite(
    problems,
    _call,
    {"array": _IN_MEMORY, "tensor": _IN_MEMORY, "dask": ["dask.array"]},
    tolerance=lambda call: 2e-2 if call.dtype == "float16" else 1e-3,
    page="docs/equivariance.md",
    count=176,
    titles={"array": "NumPy arrays", "tensor": "tensors", "dask": "Dask arrays"},
    listed=["array"],
    family=operator.attrgetter("function"),
)
