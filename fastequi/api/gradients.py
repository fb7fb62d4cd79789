"""`conv_transpose2d`, `conv2d_weight_grad`, and what serves `Conv2d.adjoint`."""

from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..cpu.engine import threads
from ..interop.arrays import Origin, accept, accept_out, as_operand, detached, on_cpu, overlap
from ..problem import dtypes
from ..problem.arrays import Array
from ..problem.options import (
    ActivationLike,
    ModeLike,
    Options,
    PaddingLike,
    PairLike,
    integer,
    parse_options,
)
from . import plans
from .recall import remembered

_PLANS_OF_A_LAYER = 64
_INT = {int}
_recall_options = remembered(parse_options)


def conv_transpose2d(
    y: Any,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PairLike = 1,
    padding: PaddingLike = None,
    output_padding: PairLike = 0,
    groups: int = 1,
    dilation: PairLike = 1,
    *,
    output_size: PairLike | None = None,
    padding_mode: ModeLike = "zeros",
    fill: complex = 0,
    activation: ActivationLike = None,
    layout: str | None = None,
    flip: bool = False,
    dtype: DTypeLike | None = None,
    exact: bool = True,
    device: str | None = None,
    stream: Any = None,
    out: Any = None,
) -> Any:
    """The transpose of `conv2d`'s linear part, then a bias and an activation.

    `sum(conv2d(x, weight) * y) == sum(x * conv_transpose2d(y, weight))` in every padding mode.
    The positional arguments are those of `torch.nn.functional.conv_transpose2d`.

    Args:
        y: shaped like a result of `conv2d`.
        weight: as `conv2d` takes it, so its first axis counts y's channels.
        bias: a scalar, or one value for each channel of the result.
        output_padding: rows and columns to add to the smallest size that `conv2d` maps to y's.
        output_size: that size itself, as (H, W) or as the whole shape.

    The other arguments are `conv2d`'s. `fill` is no part of the linear map and has no effect.
    """
    y, origin = accept("y", y, stream)
    if type(weight) is not np.ndarray:
        weight = as_operand("weight", weight)
    if bias is not None:
        bias = as_operand("bias", bias)
    options = _recall_options(
        stride, padding, dilation, groups, padding_mode, fill, activation, layout, flip, dtype,
        exact, device,
    )  # fmt: skip
    result = None if out is None else accept_out(out, origin)
    y = _apart(y, result, origin)
    plan = plans.transposed(
        (y.shape, y.dtype, y.strides), (weight.shape, weight.dtype, weight.strides),
        type(weight) is np.ndarray, None if bias is None else (bias.shape, bias.dtype), options,
        _integers("output_padding", output_padding), _integers("output_size", output_size), False,
        *_setting(result, origin),
    )  # fmt: skip
    if result is None:
        result = origin.empty(plan.result.shape, plan.result.dtype)
    plan.run_once(y, weight, bias, result, origin)
    return origin.wrap(result) if out is None else out


def conv2d_weight_grad(
    x: Any,
    weight_shape: Sequence[int],
    grad_output: Any,
    stride: PairLike = 1,
    padding: PaddingLike = None,
    dilation: PairLike = 1,
    groups: int = 1,
    *,
    padding_mode: ModeLike = "zeros",
    fill: complex = 0,
    layout: str | None = None,
    flip: bool = False,
    dtype: DTypeLike | None = None,
    exact: bool = True,
    device: str | None = None,
    stream: Any = None,
    out: Any = None,
) -> Any:
    """The gradient of `sum(conv2d(x, weight) * grad_output)` in the weight.

    Args:
        weight_shape: (O, C/groups, kH, kW), or (kH, kW) for a kernel that all channels share.
        grad_output: of the shape of `conv2d`'s result.

    The other arguments are `conv2d`'s. The result does not depend on the number of threads.
    """
    x, origin = accept("x", x, stream)
    if type(grad_output) is not np.ndarray:
        grad_output = as_operand("grad_output", grad_output)
        grad_output = on_cpu(grad_output) if origin.device is None else grad_output
    options = _recall_options(
        stride, padding, dilation, groups, padding_mode, fill, None, layout, flip, dtype, exact,
        device,
    )  # fmt: skip
    result = None if out is None else accept_out(out, origin)
    x, grad = _apart(x, result, origin), _apart(grad_output, result, origin)
    plan, prepared = plans.weight_gradient(
        (x.shape, x.dtype, x.strides), _integers("weight_shape", weight_shape),
        (grad.shape, grad.dtype, grad.strides), type(grad) is np.ndarray, options,
        *_setting(result, origin),
    )  # fmt: skip
    if result is None:
        result = origin.empty(plan.result.shape, plan.result.dtype)
    plan.run(x, grad, prepared, result, origin)
    return origin.wrap(result) if out is None else out


class Adjoint:
    """The transpose of a layer's linear part. It prepares the weight once, on first use."""

    def __init__(self, weight: Array, options: Options) -> None:
        keeps_type = options.dtype is None or dtypes.kind(options.dtype) in "fc"
        self._options = options._replace(
            activation=None, slope=0.0, dtype=options.dtype if keeps_type else None
        )
        self._weight = weight
        self._plans: dict[Hashable, tuple[Any, Any]] = {}
        self._shared: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

    def apply(self, y: Any, output_size: Any, out: Any, stream: Any) -> Any:
        if type(y) is np.ndarray and out is None and stream is None:
            size = _integers("output_size", output_size)
            key: Any = (y.shape, y.dtype, y.strides), size, (None, False, None, threads.count)
            plan, prepared = self._plans.get(key) or self._plan(key)
            if plan.shortcut:
                out = np.empty(plan.result.shape, plan.result.dtype)
                plan.shortcut(y, prepared[0], out)
                return out
        y, origin = accept("y", y, stream)
        result = None if out is None else accept_out(out, origin)
        y, size = _apart(y, result, origin), _integers("output_size", output_size)
        key = (y.shape, y.dtype, y.strides), size, _setting(result, origin)
        plan, prepared = self._plans.get(key) or self._plan(key)
        if result is None:
            result = origin.empty(plan.result.shape, plan.result.dtype)
        plan.run(y, None, prepared, result, origin)
        return origin.wrap(result) if out is None else out

    def _plan(self, key: Any) -> tuple[Any, Any]:
        (y, size, setting), weight = key, self._weight
        given = weight.shape, weight.dtype, weight.strides
        plan = plans.transposed(y, given, True, None, self._options, 0, size, True, *setting)
        ready = plan, plan.prepare(weight, None, self._shared)
        # Replaced whole and never changed, so threads need no lock.
        self._plans = dict([*self._plans.items(), (key, ready)][-_PLANS_OF_A_LAYER:])
        return ready


def _integers(name: str, value: Any) -> Any:
    """A cache key: None, an `int` or a tuple of them."""
    if value is None or type(value) is int:
        return value
    if type(value) is tuple and _INT.issuperset(map(type, value)):
        return value
    if isinstance(value, tuple | list) or np.ndim(value) == 1:
        return tuple([item if type(item) is int else integer(name, item, 0) for item in value])
    if np.ndim(value):
        raise TypeError(
            f"{name} must be a tuple of integers, got an array of shape {np.shape(value)}"
        )
    return integer(name, value, 0)


def _apart(x: Any, result: Any, origin: Origin) -> Any:
    return detached(x, origin) if result is not None and overlap(x, result) else x


def _setting(result: Any, origin: Origin) -> tuple[Any, ...]:
    """The last arguments of a plan."""
    out = None if result is None else (result.shape, result.dtype, result.strides)
    return out, origin.channels_last, origin.device, threads.count
