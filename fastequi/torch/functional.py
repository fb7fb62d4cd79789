"""The differentiable functions. They bring a call's arguments to the operators' one form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ..interop.arrays import as_array
from ..problem import dtypes, geometry
from ..problem.options import (
    ActivationLike,
    FillLike,
    ModeLike,
    PaddingLike,
    PairLike,
    one_of,
    spatial_letters,
)
from .internals import sizes
from .operators.arguments import promoted
from .operators.window import RANKS, parse
from .runtime.passes import call_layer
from .runtime.symbolic import record


def _tensor(name: str, value: Any, x: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = as_array(name, value)
    return torch.tensor(
        array.astype(dtypes.native(dtypes.check(name, array.dtype))), device=x.device
    )


def check_nan_policy(nan_policy: str) -> None:
    if one_of("nan_policy", nan_policy, ("propagate", "omit")) == "omit":
        raise ValueError(
            "nan_policy='omit' has no gradient. Pass x.detach() to fastequi's own function, or "
            "divide the convolution of x.nan_to_num() by that of its mask, ~x.isnan(), and "
            "multiply by the kernel's sum"
        )


def _apply(
    name: str, x: Tensor, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any,
    groups: int, mode: Any, fill: Any, activation: Any, layout: Any, flip: bool, dtype: Any,
    exact: bool, transposed: tuple[Any, Any] | None = None, rank: int = 2,
) -> Tensor:  # fmt: skip
    """Run on one batch, channels first. `transposed` is the output's padding and size."""
    options = stride, padding, dilation, groups, mode, fill, activation, layout, flip
    if not isinstance(x, Tensor):
        if isinstance(x, Proxy):
            rest = dtype, exact, transposed, rank
            return record(x, _apply, name, x, weight, bias, *options, *rest)
        raise TypeError(
            f"{name} must be a tensor, got {type(x).__name__}; other arrays go to fastequi itself"
        )
    weight, bias = _tensor("weight", weight, x), None if bias is None else _tensor("bias", bias, x)
    ndim, shape = x.dim(), sizes(weight)
    shares_kernel = len(shape) == rank
    if not (shares_kernel or len(shape) == rank + 2):
        kernel = ", ".join([f"k{letter}" for letter in spatial_letters(rank)])
        raise ValueError(
            f"weight must have shape (O, C/groups, {kernel}) or ({kernel}), "
            f"got {tuple(weight.shape)}"
        )
    window, activation, slope = parse(shape[-rank:], *options, None, exact)
    if ndim < rank or (shares_kernel and not torch.compiler.is_compiling()):
        # It raises for a doubtful shape.
        geometry.image_axes(tuple(sizes(x))[-rank - 2 :], layout, None, name, rank)

    x, weight, bias = promoted(x, weight, bias, window.fill, dtype)
    is_last, leading = geometry.has_channels_last(layout), None
    if is_last and ndim > rank:
        x = x.movedim(-1, -rank - 1)
    if ndim < rank + 2:
        x = x[(None,) * (rank + 2 - ndim)]
    elif ndim > rank + 2:
        leading, x = x.shape[: -rank - 1], x.flatten(0, -rank - 2)
    if flip:
        weight = weight.flip(tuple(range(-rank, 0)))
    if shares_kernel:
        channels = sizes(x)[1]
        if groups not in (1, channels):
            raise ValueError(
                f"a {rank}-D weight filters each channel separately; leave out groups={groups}"
            )
        weight = weight.expand(channels, 1, *[-1] * rank)
        window = window._replace(groups=int(channels))

    if transposed:
        y = call_layer("convolve_transposed", x, weight, bias, window, *transposed)
    else:
        y = call_layer("convolve", x, weight, bias, window, activation, slope)
    if ndim == rank and shares_kernel:
        return y[0, 0]
    if is_last:  # signals have no memory format that would put their channels last
        y = y.movedim(1, -1).contiguous() if rank == 1 else y.movedim(1, -1)
    if leading is not None:
        return y.reshape(*leading, *y.shape[1:])
    return y if ndim == rank + 2 else y[0]


def _named(function: Any, name: str, arrays: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`fastequi.{name}`, differentiable to any order in {arrays}."
    return function


def _convolution(rank: int) -> Callable[..., Tensor]:
    def conv(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PairLike = 1,
        padding: PaddingLike = None,
        dilation: PairLike = 1,
        groups: int = 1,
        *,
        padding_mode: ModeLike = "zeros",
        fill: FillLike = 0,
        activation: ActivationLike = None,
        layout: str | None = None,
        flip: bool = False,
        dtype: torch.dtype | None = None,
        exact: bool = True,
        nan_policy: str = "propagate",
    ) -> Tensor:
        if nan_policy != "propagate":
            check_nan_policy(nan_policy)
        return _apply(
            "x", x, weight, bias, stride, padding, dilation, groups, padding_mode, fill,
            activation, layout, flip, dtype, exact, None, rank,
        )  # fmt: skip

    return _named(conv, f"conv{rank}d", "`x`, `weight` and `bias`")


def _transposition(rank: int) -> Callable[..., Tensor]:
    def conv_transpose(
        y: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PairLike = 1,
        padding: PaddingLike = None,
        output_padding: PairLike = 0,
        groups: int = 1,
        dilation: PairLike = 1,
        *,
        output_size: PairLike | None = None,
        padding_mode: ModeLike = "zeros",
        layout: str | None = None,
        flip: bool = False,
        dtype: torch.dtype | None = None,
        exact: bool = True,
    ) -> Tensor:
        if isinstance(output_size, tuple | list) and len(output_size) > rank:  # a whole shape
            is_last = isinstance(layout, str) and geometry.has_channels_last(layout)
            output_size = output_size[-rank - 1 : -1] if is_last else output_size[-rank:]
        return _apply(
            "y", y, weight, bias, stride, padding, dilation, groups, padding_mode, 0, None, layout,
            flip, dtype, exact, (output_padding, output_size), rank,
        )  # fmt: skip

    return _named(conv_transpose, f"conv_transpose{rank}d", "`y`, `weight` and `bias`")


conv1d, conv2d, conv3d = map(_convolution, RANKS)
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposition, RANKS)
