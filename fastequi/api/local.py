"""A layer with a convolution's windows and none of its weight sharing."""

from typing import Any

import numpy as np

from ..interop.arrays import accept, as_array
from ..problem import dtypes
from ..problem.arrays import Array, Spec
from ..problem.convolution import Problem, describe
from ..problem.dtypes import DType
from ..problem.meaning import is_chunked
from ..problem.options import ModeLike, PaddingLike, PairLike, parse_options
from ..problem.weights import real_weights
from .operations import Input, Operation, plan, run


def locally_connected2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PairLike = 1,
    padding: PaddingLike = None,
    *,
    padding_mode: ModeLike = "zeros",
    fill: complex = 0,
    layout: str | None = None,
    device: str | None = None,
) -> Any:
    """`conv2d` with its own weights at each output pixel. With tied weights it gives the same bits.

    Args:
        weight: (H', W', O, C, kH, kW), where H' x W' is the size of the result.
        bias: a scalar, (O,) or (H', W', O).

    The other arguments are `conv2d`'s.
    """
    weight, bias = as_array("weight", weight), None if bias is None else as_array("bias", bias)
    arguments = (
        weight.shape, weight.dtype, *((None, None) if bias is None else (bias.shape, bias.dtype)),
        stride, padding, padding_mode, fill, layout, device,
    )  # fmt: skip
    if is_chunked(x):
        from . import lazy

        return lazy.locally_connected(_described, x, arguments, _real_arrays, weight, bias)
    x, origin = accept("x", x)
    schedule = plan(_described, x, origin, arguments)
    return origin.wrap(run(schedule, x, origin, _real_arrays(schedule.problem, weight, bias)))


def _described(
    x: Input,
    weight_shape: tuple[int, ...],
    weight_type: DType,
    bias_shape: tuple[int, ...] | None,
    bias_type: Any,
    stride: Any,
    padding: Any,
    mode: Any,
    fill: Any,
    layout: Any,
    device: Any,
) -> Operation:
    weight = Spec(weight_shape, weight_type)
    bias = None if bias_shape is None else Spec(bias_shape, bias_type)
    options = parse_options(
        stride, padding, padding_mode=mode, fill=fill, layout=layout, device=device
    )
    dtypes.check("weight", weight.dtype)
    if len(weight.shape) != 6 or 0 in weight.shape:
        raise ValueError(
            f"weight must have shape (H', W', O, C, kH, kW), with no empty axis, got {weight.shape}"
        )
    if bias is not None and bias.shape not in ((), weight.shape[2:3], weight.shape[:3]):
        raise ValueError(
            f"bias must be a scalar or have shape {weight.shape[2:3]} or {weight.shape[:3]}, "
            f"got shape {bias.shape}"
        )
    one_pixel = weight._replace(shape=weight.shape[2:]), bias and bias._replace(shape=())
    problem = describe(x.spec, *one_pixel, options, None, x.channels_last)
    if problem.out.shape[2:] != weight.shape[:2]:
        raise ValueError(
            f"weight must have shape {problem.out.shape[2:] + weight.shape[2:]}, a filter for each "
            f"output pixel at this stride and padding, got {weight.shape}"
        )
    return Operation("locally connected", problem)


def _real_arrays(problem: Problem, weight: Array, bias: Array | None) -> tuple[Array, Array]:
    """`real_weights`, with each pixel's outputs counted as channels of their own."""
    biases = np.zeros(weight.shape[:3], problem.types.precision if bias is None else bias.dtype)
    if bias is not None:
        biases[...] = bias
    return real_weights(problem, weight.reshape(-1, *weight.shape[3:]), biases.ravel())
