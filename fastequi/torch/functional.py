"""The differentiable functions. They bring `conv2d`'s arguments to the operators' one form."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from ..interop.arrays import as_array
from ..problem import dtypes, geometry
from ..problem.options import ActivationLike, ModeLike, PaddingLike, PairLike
from .internals import sizes
from .operators.arguments import promoted
from .operators.window import WindowParams, parse
from .runtime.passes import call_layer
from .runtime.symbolic import record


def _tensor(name: str, value: Any, x: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = as_array(name, value)
    return torch.tensor(
        array.astype(dtypes.native(dtypes.check(name, array.dtype))), device=x.device
    )


def _apply(
    name: str, x: Tensor, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any,
    groups: int, mode: Any, fill: Any, activation: Any, layout: Any, flip: bool, dtype: Any,
    exact: bool, transposed: tuple[Any, Any] | None = None,
) -> Tensor:  # fmt: skip
    """Run on four axes, channels first. `transposed` is the output's padding and size."""
    options = stride, padding, dilation, groups, mode, fill, activation, layout, flip
    if not isinstance(x, Tensor):
        if isinstance(x, Proxy):
            return record(x, _apply, name, x, weight, bias, *options, dtype, exact, transposed)
        raise TypeError(
            f"{name} must be a tensor, got {type(x).__name__}; other arrays go to fastequi itself"
        )
    weight, bias = _tensor("weight", weight, x), None if bias is None else _tensor("bias", bias, x)
    rank, shares_kernel = x.dim(), weight.dim() == 2
    if not (shares_kernel or weight.dim() == 4):
        raise ValueError(
            f"weight must have shape (O, C/groups, kH, kW) or (kH, kW), got {tuple(weight.shape)}"
        )
    fields, activation, slope = parse(*sizes(weight)[-2:], *options, None, exact)
    window = WindowParams(*fields)
    if not 2 <= rank <= 4 or (shares_kernel and not torch.compiler.is_compiling()):
        geometry.image_axes(tuple(sizes(x)), layout, None, name)  # raises for a doubtful shape

    x, weight, bias = promoted(x, weight, bias, window.fill, dtype)
    if layout == "NHWC" and rank > 2:
        x = x.movedim(-1, -3)
    if rank < 4:
        x = x[(None,) * (4 - rank)]
    if flip:
        weight = weight.flip(-2, -1)
    if shares_kernel:
        channels = sizes(x)[1]
        if groups not in (1, channels):
            raise ValueError(
                f"a 2-D weight filters each channel separately; leave out groups={groups}"
            )
        weight, window = weight.expand(channels, 1, -1, -1), window._replace(groups=int(channels))

    if transposed:
        y = call_layer("convolve_transposed", x, weight, bias, window, *transposed)
    else:
        y = call_layer("convolve", x, weight, bias, window, activation, slope)
    if layout == "NHWC":
        y = y.movedim(1, -1)
    if rank == 2 and shares_kernel:
        return y[0, ..., 0] if layout == "NHWC" else y[0, 0]
    return y if rank == 4 else y[0]


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PairLike = 1,
    padding: PaddingLike = None,
    dilation: PairLike = 1,
    groups: int = 1,
    *,
    padding_mode: ModeLike = "zeros",
    fill: complex = 0,
    activation: ActivationLike = None,
    layout: str | None = None,
    flip: bool = False,
    dtype: torch.dtype | None = None,
    exact: bool = True,
) -> Tensor:
    """`fastequi.conv2d`, differentiable to any order in `x`, `weight` and `bias`."""
    return _apply(
        "x", x, weight, bias, stride, padding, dilation, groups, padding_mode, fill, activation,
        layout, flip, dtype, exact,
    )  # fmt: skip


def conv_transpose2d(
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
    """`fastequi.conv_transpose2d`, differentiable to any order in `y`, `weight` and `bias`."""
    if isinstance(output_size, tuple | list) and len(output_size) > 2:
        output_size = output_size[-3:-1] if layout == "NHWC" else output_size[-2:]
    return _apply(
        "y", y, weight, bias, stride, padding, dilation, groups, padding_mode, 0, None, layout,
        flip, dtype, exact, (output_padding, output_size),
    )  # fmt: skip
