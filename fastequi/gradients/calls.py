"""`conv_transpose2d`, `conv2d_weight_grad`, and what serves `Conv2d.adjoint`."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import dtypes, threads
from ..arrays import Array, Origin, accept, as_array, detached, overlap
from ..cpu.gradients import Cpu
from ..options import ActivationLike, ModeLike, Options, PaddingLike, PairLike
from ..problem import Spec, check_allocation
from . import describe
from .keys import integers, recall_options
from .reduction import Reduction
from .transposition import Transposition

CACHED_PLANS = 256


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
    y, origin = accept("y", y)
    if type(weight) is not np.ndarray:
        weight = as_array("weight", weight)
    if bias is not None:
        bias = as_array("bias", bias)
    options = recall_options(
        stride, padding, dilation, groups, padding_mode, fill, activation, layout, flip, dtype,
        exact, device,
    )  # fmt: skip
    result, (y,) = _result(origin, out, stream, y)
    plan = _transposition(
        (y.shape, y.dtype, y.strides), (weight.shape, weight.dtype),
        None if bias is None else (bias.shape, bias.dtype), options,
        integers("output_padding", output_padding), integers("output_size", output_size),
        _key(result), origin.channels_last, threads.count,
    )  # fmt: skip
    return _transpose(plan, y, plan.prepare(weight, bias, {}), origin, result, out)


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
    x, origin = accept("x", x)
    if type(grad_output) is not np.ndarray:
        grad_output = as_array("grad_output", grad_output)
    options = recall_options(
        stride, padding, dilation, groups, padding_mode, fill, None, layout, flip, dtype, exact,
        device,
    )  # fmt: skip
    result, (x, grad) = _result(origin, out, stream, x, grad_output)
    plan = _reduction(
        (x.shape, x.dtype, x.strides), integers("weight_shape", weight_shape),
        (grad.shape, grad.dtype, grad.strides), options, _key(result), origin.channels_last,
        threads.count,
    )  # fmt: skip
    if result is None:
        result = origin.empty(plan.weight.shape, plan.weight.dtype)
    plan.run(x, grad, result)
    return origin.wrap(result) if out is None else out


class Adjoint:
    """The transpose of a layer's linear part. It prepares the weight once, on first use."""

    def __init__(self, weight: Array, options: Options) -> None:
        keeps_type = options.dtype is None or dtypes.kind(options.dtype) in "fc"
        self._options = options._replace(
            activation=None, slope=0.0, dtype=options.dtype if keeps_type else None
        )
        self._weight = weight
        self._plans: dict[Hashable, tuple[Transposition, Any]] = {}
        self._shared: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

    def __call__(self, y: Any, output_size: Any, out: Any, stream: Any) -> Any:
        y, origin = accept("y", y)
        result, (y,) = _result(origin, out, stream, y)
        given = y.shape, y.dtype, y.strides
        rest = (
            integers("output_size", output_size),
            _key(result),
            origin.channels_last,
            threads.count,
        )
        if (ready := self._plans.get((given, rest))) is None:
            weight = self._weight
            plan = _transposition(
                given, (weight.shape, weight.dtype), None, self._options, 0, *rest
            )
            ready = plan, plan.prepare(weight, None, self._shared)
            # Replaced whole and never changed, so threads need no lock.
            self._plans = dict([*self._plans.items(), ((given, rest), ready)][-CACHED_PLANS // 4 :])
        return _transpose(ready[0], y, ready[1], origin, result, out)


def _result(origin: Origin, out: Any, stream: Any, *inputs: Any) -> tuple[Any, Sequence[Any]]:
    """A view of `out` if there is one, and the inputs apart from it."""
    if stream is not None:
        raise ValueError(f"stream={stream!r} needs a GPU; leave it out on the CPU")
    if out is None:
        return None, inputs
    result = origin.writable(out)
    return result, [detached(x) if overlap(x, result) else x for x in inputs]


def _key(array: Any) -> Any:
    return None if array is None else (array.shape, array.dtype, array.strides)


def _transpose(
    plan: Transposition, y: Any, prepared: Any, origin: Origin, result: Any, out: Any
) -> Any:
    if result is None:
        result = origin.empty(plan.problem.out_shape, plan.problem.out.dtype)
    plan.run(y, prepared, result)
    return origin.wrap(result) if out is None else out


def _device(options: Options, thread_count: int) -> Cpu:
    if (options.device or "").startswith("cuda"):
        raise RuntimeError(f"device={options.device!r}: the gradients have no GPU kernels")
    return Cpu(thread_count)


@lru_cache(CACHED_PLANS)
def _transposition(
    y: Any, weight: Any, bias: Any, options: Options, output_padding: Any, output_size: Any,
    out: Any, channels_last: bool, thread_count: int,
) -> Transposition:  # fmt: skip
    problem = describe.transposed(
        Spec(*y), Spec(*weight), bias and Spec(*bias), options, output_padding, output_size,
        out and Spec(*out), channels_last,
    )  # fmt: skip
    if out is None:
        check_allocation(problem.out_shape, problem.out.dtype)
    return Transposition(problem, _device(options, thread_count))


@lru_cache(CACHED_PLANS)
def _reduction(
    x: Any, weight_shape: Any, grad: Any, options: Options, out: Any, channels_last: bool,
    thread_count: int,
) -> Reduction:  # fmt: skip
    problem, weight = describe.weight_gradient(
        Spec(*x), weight_shape, Spec(*grad), options, out and Spec(*out), channels_last
    )
    if out is None:
        check_allocation(weight.shape, weight.dtype)
    return Reduction(problem, weight, _device(options, thread_count))
