"""The convolution and its two transposes as operators. Each one's derivatives are the other two.

Their tensors have four axes, NCHW, and their `padding` is (top, bottom, left, right).
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

import fastequi

from ...api.recall import CACHED_PLANS
from ...interop.pytorch import plain_view
from . import portable
from .registry import Operator, composite, empty_as, operator
from .window import Window

_WINDOW = (
    "int[] stride, int[] padding, int[] dilation, int groups, str row_mode, str column_mode, "
    "Scalar fill, bool exact"
)
_FLOATS = torch.float32, torch.float64
_ACTIVATION = "str? activation, float slope"


@functools.lru_cache(CACHED_PLANS, typed=True)
def _bound(function: Operator, *fields: Any) -> Operator:
    """`function` with a window's keywords, and an activation's if the fields go on."""
    stride, (top, bottom, left, right), dilation, groups, *modes, fill, exact = fields[:8]
    keywords = {}
    if fields[8:]:
        keywords["activation"] = fields[8:] if fields[8] == "leaky_relu" else fields[8]
    return functools.partial(
        function, stride=stride, padding=((top, bottom), (left, right)), dilation=dilation,
        groups=groups, padding_mode=tuple(modes), fill=fill, layout="NCHW", exact=exact, **keywords,
    )  # fmt: skip


def _operand(tensor: Any) -> Any:
    """NumPy's view of the usual tensors, which spares them the checks that `fastequi` makes."""
    is_usual = tensor is not None and tensor.dtype in _FLOATS and tensor.is_cpu
    return plain_view(tensor) if is_usual and not tensor.is_neg() else tensor


def _save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _slope(ctx: Any) -> Tensor | float:
    """The activation's derivative. Some need the sums again, which the fused call did not keep."""
    x, weight, bias, y = ctx.saved_tensors
    if ctx.activation in ("relu", "sigmoid", "tanh"):
        return y > 0 if ctx.activation == "relu" else (1 - y) * (y + (ctx.activation == "tanh"))
    z = conv2d(x, weight, bias, *ctx.window, None, 0.0)
    if ctx.activation == "leaky_relu":
        return torch.full_like(z, ctx.slope).masked_fill(z > 0, 1)
    if ctx.activation == "silu":
        gate = torch.sigmoid(z)
        return gate * (1 + z * (1 - gate))
    return torch.erfc(-z / math.sqrt(2)) / 2 + z * torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)


class _Conv2d:
    schema = f"(Tensor x, Tensor weight, Tensor? bias, {_WINDOW}, {_ACTIVATION}) -> Tensor"

    @staticmethod
    def run(x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
        return _bound(fastequi.conv2d, *rest)(x, _operand(weight), _operand(bias))

    @staticmethod
    def fake(x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        size = Window(*rest[:-2]).outputs(x.shape[2:], weight.shape[2:])
        return empty_as(x, (x.shape[0], weight.shape[0], *size))

    @staticmethod
    def portable(x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        return portable.activated(portable.conv2d(x, weight, bias, Window(*rest[:-2])), *rest[-2:])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, weight, bias, *window, ctx.activation, ctx.slope = inputs
        ctx.window = Window(*window)
        _save(ctx, x, weight, *((bias, output) if ctx.activation else ()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight, *_), needs, window = ctx.saved_tensors, ctx.needs_input_grad, ctx.window
        if ctx.activation:
            grad = grad * _slope(ctx)
        return (
            conv_transpose2d(grad, weight.conj(), None, x.shape[2:], *window.linear())
            if needs[0]
            else None,
            conv2d_weight_grad(x.conj(), grad, weight.shape, weight.dtype, *window.conjugate())
            if needs[1]
            else None,
            grad.sum((0, 2, 3)) if needs[2] else None,
        )

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dweight: Tensor, dbias: Any, *_: Any) -> Tensor:
        x, weight, *_ = ctx.saved_tensors
        change = conv2d(dx, weight, None, *ctx.window.linear(), None, 0.0)
        change = change + conv2d(x, dweight, dbias, *ctx.window, None, 0.0)
        return change * _slope(ctx) if ctx.activation else change


class _ConvTranspose2d:
    schema = f"(Tensor y, Tensor weight, Tensor? bias, SymInt[] size, {_WINDOW}) -> Tensor"

    @staticmethod
    def run(y: Tensor, weight: Tensor, bias: Any, size: Any, *window: Any) -> Any:
        return _bound(fastequi.conv_transpose2d, *window)(
            y, _operand(weight), _operand(bias), output_size=size
        )

    @staticmethod
    def fake(y: Tensor, weight: Tensor, bias: Any, size: Any, *window: Any) -> Tensor:
        return empty_as(y, (y.shape[0], weight.shape[1] * Window(*window).groups, *size))

    @staticmethod
    def portable(y: Tensor, weight: Tensor, bias: Any, size: Any, *window: Any) -> Tensor:
        return portable.conv_transpose2d(y, weight, bias, size, Window(*window))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        y, weight, _, ctx.size, *window = inputs
        ctx.window = Window(*window).linear()
        _save(ctx, y, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (y, weight), needs, window = ctx.saved_tensors, ctx.needs_input_grad, ctx.window
        return (
            conv2d(grad, weight.conj(), None, *window, None, 0.0) if needs[0] else None,
            conv2d_weight_grad(grad, y.conj(), weight.shape, weight.dtype, *window)
            if needs[1]
            else None,
            grad.sum((0, 2, 3)) if needs[2] else None,
        )

    @staticmethod
    def jvp(ctx: Any, dy: Tensor, dweight: Tensor, dbias: Any, *_: Any) -> Tensor:
        (y, weight), rest = ctx.saved_tensors, (ctx.size, *ctx.window)
        return conv_transpose2d(dy, weight, None, *rest) + conv_transpose2d(
            y, dweight, dbias, *rest
        )


class _Conv2dWeightGrad:
    schema = f"(Tensor x, Tensor y, SymInt[] shape, ScalarType dtype, {_WINDOW}) -> Tensor"

    @staticmethod
    def run(x: Tensor, y: Tensor, shape: Any, dtype: Any, *window: Any) -> Any:
        return _bound(fastequi.conv2d_weight_grad, *window)(x, shape, _operand(y), dtype=dtype)

    @staticmethod
    def fake(x: Tensor, y: Tensor, shape: Any, dtype: Any, *window: Any) -> Tensor:
        return empty_as(x, shape, dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, y, ctx.shape, ctx.dtype, *window = inputs
        ctx.window = Window(*window)
        _save(ctx, x, y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, y), needs, window = ctx.saved_tensors, ctx.needs_input_grad, ctx.window
        return (
            conv_transpose2d(y.conj(), grad, None, x.shape[2:], *window.linear())
            if needs[0]
            else None,
            conv2d(x.conj(), grad, None, *window.conjugate(), None, 0.0) if needs[1] else None,
        )

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dy: Tensor, *_: Any) -> Tensor:
        (x, y), weight = ctx.saved_tensors, (ctx.shape, ctx.dtype)
        change = conv2d_weight_grad(dx, y, *weight, *ctx.window.linear())
        return change + conv2d_weight_grad(x, dy, *weight, *ctx.window)


def _transposed_by(y: Tensor, weight: Tensor, bias: Any, extra: Any, *window: Any) -> Tensor:
    size = [y.shape[2 + axis] * window[0][axis] + extra[axis] for axis in (0, 1)]
    return conv_transpose2d(y, weight, bias, size, *window)


# `torch.jit.trace` cannot record a SymInt, so it gets the size less y's times the stride.
traced_transpose: Operator = composite(
    "traced_transpose",
    f"(Tensor y, Tensor weight, Tensor? bias, int[] extra, {_WINDOW}) -> Tensor",
    _transposed_by,
)
conv2d: Operator = operator("conv2d", _Conv2d)
conv_transpose2d: Operator = operator("conv_transpose2d", _ConvTranspose2d)
conv2d_weight_grad: Operator = operator("conv2d_weight_grad", _Conv2dWeightGrad)
