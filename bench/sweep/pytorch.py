"""`fastequi.torch`'s functions and converted modules, alone and with their backward pass."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ..problems import upsampling
from ..problems.workloads import Workload
from . import Suite, gradients

_PASSES = {"": "forward", "_backward": "forward and backward"}


@dataclasses.dataclass(frozen=True)
class Layer(Workload):
    transposed: bool = False


def problems(seed: int) -> Iterator[Layer]:
    """The problems of the gradients' suite, with upsampling layers as transposed convolutions."""
    for number, work in enumerate(gradients.problems(seed)):
        transposed = gradients.family(work) in upsampling.FAMILIES
        changes = {"weight": work.full_weight, "groups": work.full_groups, "bias": number % 2 > 0}
        yield Layer(**vars(work) | changes, transposed=transposed)


def _module(layer: Layer, weight: Any) -> Any:
    import torch
    from torch import nn

    torch.manual_seed(0)
    geometry, rest = (layer.kernel, layer.strides, layer.pads), (layer.groups, layer.bias)
    if layer.transposed:
        module: Any = nn.ConvTranspose2d(layer.out[1], layer.x[1], *geometry, layer.unread, *rest)
    else:
        module = nn.Conv2d(layer.x[1], layer.out[1], *geometry, layer.dilations, *rest, layer.mode)
    module.weight = nn.Parameter(weight)
    if layer.bias:
        module.bias = nn.Parameter(module.bias.to(weight.dtype))
    return module


def _function(layer: Layer, module: Any) -> Callable[[Any], Any]:
    import fastequi.torch

    common = module.weight, module.bias, layer.strides, layer.pads
    if layer.transposed:
        return lambda y: fastequi.torch.conv_transpose2d(y, *common, layer.unread, layer.groups)
    rest = layer.dilations, layer.groups
    return lambda x: fastequi.torch.conv2d(x, *common, *rest, padding_mode=layer.mode)


def call(engine: str, layer: Layer) -> Callable[[], Any]:
    import torch

    from fastequi.torch import convert

    gradients.require_pytorch(layer)
    x, weight, y = gradients.tensors(layer, *gradients.arrays(layer))
    x, y = (y, x) if layer.transposed else (x, y)
    run = module = _module(layer, weight)
    if engine.startswith("module"):
        run = module = convert(module)
    elif engine.startswith("function"):
        run = _function(layer, module)
    torch.set_grad_enabled(engine.endswith("backward"))
    if not torch.is_grad_enabled():
        return functools.partial(run, x)
    leaves = x.requires_grad_(), *module.parameters()
    return lambda: torch.autograd.grad(run(x), leaves, y)


SUITE = Suite(
    problems,
    call,
    {ours + kind: ["torch" + kind] for kind in _PASSES for ours in ("function", "module")},
    gradients.tolerance,
    page="docs/pytorch.md",
    count=90,
    titles={
        ours + kind: f"{ours}, {title}"
        for kind, title in _PASSES.items()
        for ours in ("function", "module")
    },
    listed=["module", "module_backward"],
    family=gradients.family,
    result=lambda engine: engine.partition("_")[2],
)
