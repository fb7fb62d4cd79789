"""The pools and the polyphase grids as operators, on tensors with four axes."""

from typing import Any

import torch
from torch import Tensor

import fastequi

from . import portable
from .registry import Operator, empty_as, operator
from .window import padding_only


class _MaxPool2d:
    """For inference: the gradient needs indices, which this does not keep."""

    schema = (
        "(Tensor x, int[] kernel, int[] stride, int[] padding, str row_mode, str column_mode) "
        "-> Tensor"
    )

    def run(self, x: Tensor, kernel: Any, stride: Any, padding: Any, *modes: str) -> Any:
        sides = padding[:2], padding[2:]
        fill = portable.lowest(x.dtype) if "constant" in modes else 0
        return fastequi.max_pool2d(
            x, kernel, stride, sides, padding_mode=modes, fill=fill, layout="NCHW"
        )

    def fake(self, x: Tensor, kernel: Any, stride: Any, padding: Any, *modes: str) -> Tensor:
        window = padding_only(padding, modes)._replace(stride=stride)
        return empty_as(x, (*x.shape[:2], *window.outputs(x.shape[2:], kernel)))


class _GlobalPool:
    def fake(self, x: Tensor) -> Tensor:
        return x.new_empty(x.shape[:2])


class _GlobalAvgPool2d(_GlobalPool):
    schema = "(Tensor x) -> Tensor"

    def run(self, x: Tensor) -> Any:
        return fastequi.global_avg_pool2d(x, layout="NCHW")

    def portable(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))

    def setup_context(self, ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.shape = inputs[0].shape

    def gradients(self, ctx: Any, grad: Tensor) -> Any:
        return [lambda: (grad / (ctx.shape[2] * ctx.shape[3]))[..., None, None].expand(ctx.shape)]

    def jvp(self, ctx: Any, dx: Tensor, *_: Any) -> Tensor:
        return global_avg_pool2d(dx)


class _GlobalMaxPool2d(_GlobalPool):
    """For inference, like `max_pool2d`."""

    schema = "(Tensor x) -> Tensor"

    def run(self, x: Tensor) -> Any:
        return fastequi.global_max_pool2d(x, layout="NCHW")


class _StrongestPhase:
    """For each sample, the grid that `polyphase_downsample2d` keeps."""

    schema = "(Tensor x, int[] stride) -> Tensor"
    waits = True

    def run(self, x: Tensor, stride: Any) -> Any:
        return fastequi.polyphase_downsample2d(x, stride, layout="NCHW")[1]

    def fake(self, x: Tensor, stride: Any) -> Tensor:
        return x.new_empty((x.shape[0], 2), dtype=torch.int64)


class _Roll:
    """Shift each sample circularly by its own row of `shifts`."""

    schema = "(Tensor x, Tensor shifts) -> Tensor"
    waits = True

    def run(self, x: Tensor, shifts: Tensor) -> Any:
        if len(x) == 1:
            return fastequi.translate(x, tuple(shifts[0].tolist()), layout="NCHW")
        result = empty_as(x, x.shape)
        for n, shift in enumerate(shifts.tolist()):
            result[n] = fastequi.translate(x[n : n + 1], tuple(shift), layout="NCHW")[0]
        return result

    def fake(self, x: Tensor, shifts: Tensor) -> Tensor:
        return empty_as(x, x.shape)

    def setup_context(self, ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    def gradients(self, ctx: Any, grad: Tensor) -> Any:
        return [lambda: roll(grad, -ctx.saved_tensors[0])]

    def jvp(self, ctx: Any, dx: Tensor, *_: Any) -> Tensor:
        return roll(dx, ctx.saved_tensors[0])


max_pool2d: Operator = operator("max_pool2d", _MaxPool2d())
global_avg_pool2d: Operator = operator("global_avg_pool2d", _GlobalAvgPool2d())
global_max_pool2d: Operator = operator("global_max_pool2d", _GlobalMaxPool2d())
strongest_phase: Operator = operator("strongest_phase", _StrongestPhase())
roll: Operator = operator("roll", _Roll())
