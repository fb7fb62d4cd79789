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
from .window import WindowParams

_WINDOW = (
    "int[] stride, int[] padding, int[] dilation, int groups, str row_mode, str column_mode, "
    "Scalar fill, bool exact"
)
_FLOATS = torch.float32, torch.float64
_ACTIVATION = "str? activation, float slope"


@functools.lru_cache(CACHED_PLANS, typed=True)
def _bound(function: Operator, *options: Any) -> Operator:
    """`function` with the keywords for a window's fields, which an activation's may follow."""
    window, activation = WindowParams(*options[:8]), options[8:]
    keywords = window._asdict()
    keywords["padding"] = window.padding[:2], window.padding[2:]
    keywords["padding_mode"] = keywords.pop("row_mode"), keywords.pop("column_mode")
    if activation:
        keywords["activation"] = activation if activation[0] == "leaky_relu" else activation[0]
    return functools.partial(function, layout="NCHW", **keywords)


def _operand(tensor: Any) -> Any:
    """NumPy's view of the usual tensors, which spares them the checks that `fastequi` makes."""
    is_usual = tensor is not None and tensor.dtype in _FLOATS and tensor.is_cpu
    return plain_view(tensor) if is_usual and not tensor.is_neg() else tensor


def _save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _activation_derivative(ctx: Any) -> Tensor | float:
    """Some need the sums again, which the fused call did not keep."""
    x, weight, bias, y = ctx.saved_tensors
    if ctx.activation == "relu":
        return y > 0
    if ctx.activation == "sigmoid":
        return (1 - y) * y
    if ctx.activation == "tanh":
        return (1 - y) * (1 + y)
    z = conv2d(x, weight, bias, *ctx.window, None, 0.0)
    if ctx.activation == "leaky_relu":
        return torch.full_like(z, ctx.slope).masked_fill(z > 0, 1)
    if ctx.activation == "silu":
        gate = torch.sigmoid(z)
        return gate * (1 + z * (1 - gate))
    return torch.erfc(-z / math.sqrt(2)) / 2 + z * torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def _weight_gradient(x: Tensor, y: Tensor, weight: Tensor, window: WindowParams) -> Tensor:
    return conv2d_weight_grad(x, y, weight.shape, weight.dtype, *window)


class _Conv2d:
    schema = f"(Tensor x, Tensor weight, Tensor? bias, {_WINDOW}, {_ACTIVATION}) -> Tensor"

    def run(self, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
        return _bound(fastequi.conv2d, *rest)(x, _operand(weight), _operand(bias))

    def fake(self, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        size = WindowParams(*rest[:-2]).outputs(x.shape[2:], weight.shape[2:])
        return empty_as(x, (x.shape[0], weight.shape[0], *size))

    def portable(self, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        *window, activation, slope = rest
        y = portable.conv2d(x, weight, bias, WindowParams(*window))
        return portable.activated(y, activation, slope)

    def setup_context(self, ctx: Any, inputs: Any, output: Tensor) -> None:
        x, weight, bias, *window, ctx.activation, ctx.slope = inputs
        ctx.window = WindowParams(*window)
        _save(ctx, x, weight, *((bias, output) if ctx.activation else ()))

    def gradients(self, ctx: Any, grad: Tensor) -> Any:
        (x, weight, *_), window = ctx.saved_tensors, ctx.window
        if ctx.activation:
            grad = grad * _activation_derivative(ctx)
        return (
            lambda: conv_transpose2d(grad, weight.conj(), None, x.shape[2:], *window.linear()),
            lambda: _weight_gradient(x.conj(), grad, weight, window.conjugate()),
            lambda: grad.sum((0, 2, 3)),
        )

    def jvp(self, ctx: Any, dx: Tensor, dweight: Tensor, dbias: Any, *_: Any) -> Tensor:
        x, weight, *_ = ctx.saved_tensors
        change = conv2d(dx, weight, None, *ctx.window.linear(), None, 0.0)
        change = change + conv2d(x, dweight, dbias, *ctx.window, None, 0.0)
        return change * _activation_derivative(ctx) if ctx.activation else change


class _ConvTranspose2d:
    schema = f"(Tensor y, Tensor weight, Tensor? bias, SymInt[] size, {_WINDOW}) -> Tensor"

    def run(self, y: Tensor, weight: Tensor, bias: Any, size: Any, *window: Any) -> Any:
        transpose = _bound(fastequi.conv_transpose2d, *window)
        return transpose(y, _operand(weight), _operand(bias), output_size=size)

    def fake(self, y: Tensor, weight: Tensor, bias: Any, size: Any, *window: Any) -> Tensor:
        return empty_as(y, (y.shape[0], weight.shape[1] * WindowParams(*window).groups, *size))

    def portable(self, y: Tensor, weight: Tensor, bias: Any, size: Any, *window: Any) -> Tensor:
        return portable.conv_transpose2d(y, weight, bias, size, WindowParams(*window))

    def setup_context(self, ctx: Any, inputs: Any, output: Tensor) -> None:
        y, weight, _, ctx.size, *window = inputs
        ctx.window = WindowParams(*window).linear()
        _save(ctx, y, weight)

    def gradients(self, ctx: Any, grad: Tensor) -> Any:
        (y, weight), window = ctx.saved_tensors, ctx.window
        return (
            lambda: conv2d(grad, weight.conj(), None, *window, None, 0.0),
            lambda: _weight_gradient(grad, y.conj(), weight, window),
            lambda: grad.sum((0, 2, 3)),
        )

    def jvp(self, ctx: Any, dy: Tensor, dweight: Tensor, dbias: Any, *_: Any) -> Tensor:
        (y, weight), rest = ctx.saved_tensors, (ctx.size, *ctx.window)
        change = conv_transpose2d(dy, weight, None, *rest)
        return change + conv_transpose2d(y, dweight, dbias, *rest)


class _Conv2dWeightGrad:
    schema = f"(Tensor x, Tensor y, SymInt[] shape, ScalarType dtype, {_WINDOW}) -> Tensor"

    def run(self, x: Tensor, y: Tensor, shape: Any, dtype: Any, *window: Any) -> Any:
        return _bound(fastequi.conv2d_weight_grad, *window)(x, shape, _operand(y), dtype=dtype)

    def fake(self, x: Tensor, y: Tensor, shape: Any, dtype: Any, *window: Any) -> Tensor:
        return empty_as(x, shape, dtype)

    def setup_context(self, ctx: Any, inputs: Any, output: Tensor) -> None:
        x, y, ctx.shape, ctx.dtype, *window = inputs
        ctx.window = WindowParams(*window)
        _save(ctx, x, y)

    def gradients(self, ctx: Any, grad: Tensor) -> Any:
        (x, y), window = ctx.saved_tensors, ctx.window
        return (
            lambda: conv_transpose2d(y.conj(), grad, None, x.shape[2:], *window.linear()),
            lambda: conv2d(x.conj(), grad, None, *window.conjugate(), None, 0.0),
        )

    def jvp(self, ctx: Any, dx: Tensor, dy: Tensor, *_: Any) -> Tensor:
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
conv2d: Operator = operator("conv2d", _Conv2d())
conv_transpose2d: Operator = operator("conv_transpose2d", _ConvTranspose2d())
conv2d_weight_grad: Operator = operator("conv2d_weight_grad", _Conv2dWeightGrad())
