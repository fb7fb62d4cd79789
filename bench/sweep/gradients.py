"""`conv_transpose2d`, `Conv2d.adjoint` and `conv2d_weight_grad` on random layers and decoders."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fastequi
from fastequi.problem.arrays import Array

from ..peers import engines
from ..peers.engines import require
from ..problems import upsampling
from ..problems.convolutions import problems as convolutions
from ..problems.workloads import Workload
from . import Suite

_RIVALS = {
    "transpose": ("torch_transpose", "opencv", "fft_per_call"),
    "adjoint": ("torch_transpose", "opencv", "fft", "onnxruntime", "openvino"),
    "weight": ("torch_weight",),
}


def problems(seed: int) -> Iterator[Workload]:
    """Two convolutions, then one upsampling layer. Bias and activation have no transpose."""
    layers = convolutions(seed)
    for decoder in upsampling.problems(seed):
        for work in (next(layers), next(layers), decoder):
            yield dataclasses.replace(work, dtype=work.out_dtype.name, bias=False, activation=None)


def family(work: Workload) -> str:
    return work.name.rstrip("0123456789")


def tolerance(work: Workload) -> float:
    """A weight's gradient sums millions of terms, which PyTorch does in long chains."""
    return 30 * engines.TOLERANCES[np.finfo(work.out_dtype).dtype.itemsize]


def arrays(work: Workload) -> tuple[Array, Array, Array]:
    """x, the weight and a gradient of the result."""
    x, weight, _ = work.arrays()
    return (
        x,
        weight,
        Workload("", work.out, (1, 1), layout=work.layout, dtype=work.dtype).arrays(1)[0],
    )


def require_pytorch(work: Workload) -> None:
    require(work.mode != "symmetric", "another mode")
    require(work.mode in ("zeros", "replicate") or np.less(work.pads, work.x[2:]).all(), "room")
    is_plain = work.dtype == "float32" and math.prod(work.kernel) <= 81
    is_quick = work.dtype != "float16" and work.full_weight[1] > 1
    is_quick |= is_plain and work.x[1] > 4
    require(is_quick or work.flops < (1e8 if is_plain else 3e7), "less work")


def tensors(work: Workload, x: Array, weight: Array, y: Array) -> tuple[Any, Any, Any]:
    """The arrays as PyTorch holds them: with NCHW axes, whatever their memory format."""
    import torch

    form = torch.channels_last if work.layout == "NHWC" else torch.contiguous_format
    kernel = torch.from_numpy(weight).expand(work.full_weight).clone(memory_format=form)
    return torch.from_numpy(work.to_nchw(x)), kernel, torch.from_numpy(work.to_nchw(y))


def _pytorch(work: Workload, wanted: int, *given: Array) -> Callable[[], Any]:
    """The gradient of the input (0) or of the weight (1)."""
    import torch
    from torch.nn import functional

    x, weight, y = tensors(work, *given)
    strides, pads, dilations, groups = work.strides, work.pads, work.dilations, work.full_groups
    if work.mode == "zeros" and not wanted:
        arguments = y, weight, None, strides, pads, work.unread, groups, dilations
        return lambda: work.from_nchw(functional.conv_transpose2d(*arguments).numpy())

    leaves = x.conj().requires_grad_(not wanted), weight.conj().requires_grad_(bool(wanted))
    x = leaves[0]
    if work.mode != "zeros":
        x, pads = functional.pad(x, (pads[1], pads[1], pads[0], pads[0]), work.mode), (0, 0)
    result = functional.conv2d(x, leaves[1], None, strides, pads, dilations, groups)

    def run() -> Any:
        gradient = torch.autograd.grad(result, leaves[wanted], y, retain_graph=True)[0]
        if not wanted:
            return work.from_nchw(gradient.resolve_conj().numpy())
        return (gradient.sum((0, 1)) if len(work.weight) == 2 else gradient).resolve_conj()

    return run


def _ours(engine: str, work: Workload, x: Array, weight: Array, y: Array) -> Callable[[], Any]:
    options = {name: value for name, value in work.options.items() if name != "activation"}
    if engine == "transpose":
        return lambda: fastequi.conv_transpose2d(y, weight, output_size=x.shape, **options)
    if engine == "adjoint":
        return functools.partial(fastequi.Conv2d(weight, **options).adjoint, y, x.shape)
    return lambda: fastequi.conv2d_weight_grad(x, weight.shape, y, **options)


def call(engine: str, work: Workload) -> Callable[[], Any]:
    if engine in _RIVALS:
        return _ours(engine, work, *arrays(work))
    if engine.startswith("torch"):
        require_pytorch(work)
        return _pytorch(work, engine == "torch_weight", *arrays(work))
    peer: Any = engines.PEERS[engine]
    if engine in ("onnxruntime", "openvino"):
        require(work.mode == "zeros" and work.dtype == "float32", "zero padding and float32")
        require_pytorch(work)  # they are slow where it is
        _, weight, y = arrays(work)
        return functools.partial(peer(work, weight, None, transposes=True), y)
    # Where no padding folds back, the transpose of a filter is the turned filter.
    require(work.mode in ("zeros", "circular") and work.out == work.x, "nothing to fold")
    require(work.full_weight[1] == 1, "a depthwise weight")
    _, weight, y = arrays(work)
    return functools.partial(peer(work, weight[..., ::-1, ::-1].copy(), None), y)


SUITE = Suite(
    problems,
    call,
    _RIVALS,
    tolerance,
    page="docs/gradients.md",
    count=120,
    titles={
        "transpose": "`conv_transpose2d`",
        "adjoint": "`layer.adjoint`",
        "weight": "`conv2d_weight_grad`",
    },
    family=family,
    result=lambda engine: "weight" if engine.endswith("weight") else "input",
)
