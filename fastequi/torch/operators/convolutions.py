"""The convolution and its two transposes as operators. Each one's derivatives are the other two.

Each has a name for every rank, such as `conv1d`, and takes a batch with its channels first. Saved
graphs call the operators, so their names and schemas must stay as they are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fastequi

from ...api.recall import CACHED_PLANS
from ...interop.pytorch import plain_view
from ...problem.options import layouts
from . import portable
from .registry import Operator, composite, empty_as, operator
from .window import RANKS, WindowParams, from_arguments

_FLOATS = torch.float32, torch.float64
_MODES = "str depth_mode", "str row_mode", "str column_mode"


def _schema(first: str, rank: int, last: str = "") -> str:
    modes = ", ".join(_MODES[-rank:])
    window = f"int[] stride, int[] padding, int[] dilation, int groups, {modes}, Scalar fill"
    return f"({first}, {window}, bool exact{last}) -> Tensor"


class _Definition:
    name: str  # of the operator and of fastequi's function, with a place for the rank
    first: str  # the arguments before the window's
    last = ""

    def __init__(self, rank: int) -> None:
        self.schema = _schema(self.first, rank, self.last)
        self.function = getattr(fastequi, self.name.format(rank))


def _keywords(window: WindowParams) -> dict[str, Any]:
    """For fastequi's function."""
    keywords, axes = window._asdict(), range(window.rank)
    modes = keywords.pop("modes")
    if "/" in "".join(modes):
        modes = tuple(tuple(mode for mode, _ in window.borders(axis)) for axis in axes)
        keywords["fill"] = tuple(tuple(fill for _, fill in window.borders(axis)) for axis in axes)
    padding = tuple(map(window.widths, axes))
    return keywords | {"padding": padding, "padding_mode": modes, "layout": layouts(len(axes))[0]}


@functools.lru_cache(CACHED_PLANS, typed=True)
def _bound(function: Operator, *options: Any) -> Operator:
    """`function` with the keywords for a window's arguments, which an activation's may follow."""
    count = len(WindowParams._fields) - 1 + len(options[0])  # there is a mode for each axis
    keywords, activation = _keywords(from_arguments(options[:count])), options[count:]
    if activation:
        keywords["activation"] = activation if activation[0] == "leaky_relu" else activation[0]
    return functools.partial(function, **keywords)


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
    z = conv(x, weight, bias, ctx.window)
    if ctx.activation == "leaky_relu":
        return torch.full_like(z, ctx.slope).masked_fill(z > 0, 1)
    if ctx.activation == "silu":
        gate = torch.sigmoid(z)
        return gate * (1 + z * (1 - gate))
    return torch.erfc(-z / math.sqrt(2)) / 2 + z * torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def _bias_gradient(grad: Tensor) -> Tensor:
    return grad.sum((0, *range(2, grad.dim())))


class _Conv(_Definition):
    name = "conv{}d"
    first, last = "Tensor x, Tensor weight, Tensor? bias", ", str? activation, float slope"

    def run(self, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
        return _bound(self.function, *rest)(x, _operand(weight), _operand(bias))

    def fake(self, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        size = from_arguments(rest[:-2]).outputs(x.shape[2:], weight.shape[2:])
        return empty_as(x, (x.shape[0], weight.shape[0], *size))

    def portable(self, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Tensor:
        y = portable.conv(x, weight, bias, from_arguments(rest[:-2]))
        return portable.activated(y, *rest[-2:])

    def setup_context(self, ctx: Any, inputs: Any, output: Tensor) -> None:
        x, weight, bias, *window, ctx.activation, ctx.slope = inputs
        ctx.window = from_arguments(window)
        _save(ctx, x, weight, *((bias, output) if ctx.activation else ()))

    def gradients(self, ctx: Any, grad: Tensor) -> Any:
        (x, weight, *_), window = ctx.saved_tensors, ctx.window
        if ctx.activation:
            grad = grad * _activation_derivative(ctx)
        return (
            lambda: conv_transpose(grad, weight.conj(), None, x.shape[2:], window.linear()),
            lambda: weight_grad(x.conj(), grad, weight.shape, weight.dtype, window.conjugate()),
            lambda: _bias_gradient(grad),
        )

    def jvp(self, ctx: Any, dx: Tensor, dweight: Tensor, dbias: Any, *_: Any) -> Tensor:
        x, weight, *_ = ctx.saved_tensors
        change = conv(dx, weight, None, ctx.window.linear()) + conv(x, dweight, dbias, ctx.window)
        return change * _activation_derivative(ctx) if ctx.activation else change


class _ConvTranspose(_Definition):
    name, first = "conv_transpose{}d", "Tensor y, Tensor weight, Tensor? bias, SymInt[] size"

    def run(self, y: Tensor, weight: Tensor, bias: Any, size: Any, *window: Any) -> Any:
        transpose = _bound(self.function, *window)
        return transpose(y, _operand(weight), _operand(bias), output_size=size)

    def fake(self, y: Tensor, weight: Tensor, bias: Any, size: Any, *window: Any) -> Tensor:
        return empty_as(y, (y.shape[0], weight.shape[1] * from_arguments(window).groups, *size))

    def portable(self, y: Tensor, weight: Tensor, bias: Any, size: Any, *window: Any) -> Tensor:
        return portable.conv_transpose(y, weight, bias, size, from_arguments(window))

    def setup_context(self, ctx: Any, inputs: Any, output: Tensor) -> None:
        y, weight, _, ctx.size, *window = inputs
        ctx.window = from_arguments(window).linear()
        _save(ctx, y, weight)

    def gradients(self, ctx: Any, grad: Tensor) -> Any:
        (y, weight), window = ctx.saved_tensors, ctx.window
        return (
            lambda: conv(grad, weight.conj(), None, window),
            lambda: weight_grad(grad, y.conj(), weight.shape, weight.dtype, window),
            lambda: _bias_gradient(grad),
        )

    def jvp(self, ctx: Any, dy: Tensor, dweight: Tensor, dbias: Any, *_: Any) -> Tensor:
        (y, weight), rest = ctx.saved_tensors, (ctx.size, ctx.window)
        return conv_transpose(dy, weight, None, *rest) + conv_transpose(y, dweight, dbias, *rest)


class _ConvWeightGrad(_Definition):
    name, first = "conv{}d_weight_grad", "Tensor x, Tensor y, SymInt[] shape, ScalarType dtype"

    def run(self, x: Tensor, y: Tensor, shape: Any, dtype: Any, *window: Any) -> Any:
        return _bound(self.function, *window)(x, shape, _operand(y), dtype=dtype)

    def fake(self, x: Tensor, y: Tensor, shape: Any, dtype: Any, *window: Any) -> Tensor:
        return empty_as(x, shape, dtype)

    def setup_context(self, ctx: Any, inputs: Any, output: Tensor) -> None:
        x, y, ctx.shape, ctx.dtype, *window = inputs
        ctx.window = from_arguments(window)
        _save(ctx, x, y)

    def gradients(self, ctx: Any, grad: Tensor) -> Any:
        (x, y), window = ctx.saved_tensors, ctx.window
        return (
            lambda: conv_transpose(y.conj(), grad, None, x.shape[2:], window.linear()),
            lambda: conv(x.conj(), grad, None, window.conjugate()),
        )

    def jvp(self, ctx: Any, dx: Tensor, dy: Tensor, *_: Any) -> Tensor:
        (x, y), weight = ctx.saved_tensors, (ctx.shape, ctx.dtype)
        change = weight_grad(dx, y, *weight, ctx.window.linear())
        return change + weight_grad(x, dy, *weight, ctx.window)


def _operators(kind: Callable[[int], _Definition]) -> dict[int, Operator]:
    definitions = {rank: kind(rank) for rank in RANKS}
    return {rank: operator(each.name.format(rank), each) for rank, each in definitions.items()}


_CONV, _TRANSPOSE, _WEIGHT_GRAD = map(_operators, (_Conv, _ConvTranspose, _ConvWeightGrad))


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    window: WindowParams,
    activation: str | None = None,
    slope: float = 0.0,
) -> Tensor:
    return _CONV[len(window.stride)](x, weight, bias, *window.arguments(), activation, slope)


def conv_transpose(y: Tensor, weight: Tensor, bias: Any, size: Any, window: WindowParams) -> Tensor:
    return _TRANSPOSE[len(size)](y, weight, bias, size, *window.arguments())


def weight_grad(x: Tensor, y: Tensor, shape: Any, dtype: Any, window: WindowParams) -> Tensor:
    return _WEIGHT_GRAD[len(window.stride)](x, y, shape, dtype, *window.arguments())


def _transposed_by(y: Tensor, weight: Tensor, bias: Any, extra: Any, *arguments: Any) -> Tensor:
    window = from_arguments(arguments)
    size = [y.shape[2 + axis] * window.stride[axis] + more for axis, more in enumerate(extra)]
    return conv_transpose(y, weight, bias, size, window)


# `torch.jit.trace` cannot record a SymInt, so it gets the size less y's times the stride.
TRACED_TRANSPOSE = {
    rank: composite(
        "traced_transpose" if rank == 2 else f"traced_transpose{rank}d",
        _schema("Tensor y, Tensor weight, Tensor? bias, int[] extra", rank),
        _transposed_by,
    )
    for rank in RANKS
}
