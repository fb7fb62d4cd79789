"""The differentiable functions. They bring `conv2d`'s arguments to the operators' one form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import dtypes, geometry
from ..arrays import as_array
from ..gradients.describe import transposed_size
from ..options import ActivationLike, ModeLike, PaddingLike, PairLike, pair, parse_options
from ..recall import remembered
from . import convolutions
from .convolutions import Window
from .registry import constant, is_recorded


@constant
@remembered
def _parsed(height: int, width: int, *options: Any) -> Any:
    parsed = parse_options(*options)
    rows, columns = geometry.slide(0, height, parsed, 0), geometry.slide(0, width, parsed, 1)
    padding = rows.before, rows.after, columns.before, columns.after
    window = (
        parsed.stride,
        padding,
        parsed.dilation,
        parsed.groups,
        *parsed.modes,
        parsed.fill,
        parsed.exact,
    )
    return window, parsed.activation, parsed.slope


_pair = constant(lambda *arguments: pair(*arguments))


def window_of(
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    groups: int = 1,
    mode: Any = "zeros",
    fill: complex = 0,
    exact: bool = True,
) -> Window:
    options = stride, padding, dilation, groups, mode, fill, None, None, False, None, exact
    return Window(*_parsed(kernel[0], kernel[1], *options)[0])


@constant
def _result_type(x: Any, weight: Any, bias: Any, fill: complex, wanted: Any) -> torch.dtype:
    given: Any = (
        t and dtypes.of_torch(name, t) for name, t in (("x", x), ("weight", weight), ("bias", bias))
    )
    x, weight, bias = given
    result = dtypes.resolve(x, weight, bias, fill, wanted and dtypes.requested(wanted)).result
    if dtypes.kind(result) not in "fc":
        raise TypeError(f"dtype={wanted} has no gradient; use a floating type, or fastequi.conv2d")
    return getattr(torch, result.name)


def _tensor(name: str, value: Any, x: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = as_array(name, value)
    return torch.tensor(
        array.astype(dtypes.native(dtypes.check(name, array.dtype))), device=x.device
    )


def promoted(x: Tensor, weight: Tensor, bias: Any, fill: complex, dtype: Any = None) -> Any:
    """The tensors in the types that the operators take."""
    if (weight.is_meta or (bias is not None and bias.is_meta)) and not x.is_meta:
        raise ValueError(f"the weights are on the meta device, but the input is on {x.device}")
    given, bias_type = x.dtype, None if bias is None else bias.dtype
    is_uniform = weight.dtype == given and bias_type in (None, given)
    if is_uniform and given.is_floating_point and dtype is None and not isinstance(fill, complex):
        return x, weight, bias
    result = _result_type(given, weight.dtype, bias_type, fill, dtype)
    # Half types are summed in float32, so their weights keep that precision.
    precise = torch.promote_types(result, torch.float32)
    return x.to(result), weight.to(precise), None if bias is None else bias.to(precise)


def _apply(
    run: Callable[..., Tensor], name: str, x: Tensor, weight: Any, bias: Any, stride: Any,
    padding: Any, dilation: Any, groups: int, mode: Any, fill: Any, activation: Any, layout: Any,
    flip: bool, dtype: Any, exact: bool,
) -> Tensor:  # fmt: skip
    """`run(x, weight, bias, window, activation, slope)` on four axes, channels first."""
    if not isinstance(x, Tensor):
        raise TypeError(
            f"{name} must be a tensor, got {type(x).__name__}; other arrays go to fastequi itself"
        )
    weight, bias = _tensor("weight", weight, x), None if bias is None else _tensor("bias", bias, x)
    rank, shares_kernel = x.dim(), weight.dim() == 2
    if not (shares_kernel or weight.dim() == 4):
        raise ValueError(
            f"weight must have shape (O, C/groups, kH, kW) or (kH, kW), got {tuple(weight.shape)}"
        )
    options = stride, padding, dilation, groups, mode, fill, activation, layout, flip, None, exact
    fields, activation, slope = _parsed(weight.shape[-2], weight.shape[-1], *options)
    window = Window(*fields)
    if not 2 <= rank <= 4 or (shares_kernel and not torch.compiler.is_compiling()):
        geometry.image_axes(tuple(x.shape), layout, None, name)

    x, weight, bias = promoted(x, weight, bias, window.fill, dtype)
    if layout == "NHWC" and rank > 2:
        x = x.movedim(-1, -3)
    if rank < 4:
        x = x[(None,) * (4 - rank)]
    if flip:
        weight = weight.flip(-2, -1)
    if shares_kernel:
        if groups not in (1, x.shape[1]):
            raise ValueError(
                f"a 2-D weight filters each channel separately; leave out groups={groups}"
            )
        weight, window = (
            weight.expand(x.shape[1], 1, -1, -1),
            window._replace(groups=int(x.shape[1])),
        )

    y = run(x, weight, bias, window, activation, slope)
    if layout == "NHWC":
        y = y.movedim(1, -1)
    if rank == 2 and shares_kernel:
        return y[0, ..., 0] if layout == "NHWC" else y[0, 0]
    return y if rank == 4 else y[0]


def _per_channel(bias: Tensor | None, channels: int) -> Tensor | None:
    return bias.expand(channels) if bias is not None and bias.dim() == 0 else bias


def _convolve(x: Tensor, weight: Tensor, bias: Any, window: Window, *activation: Any) -> Tensor:
    return convolutions.conv2d(x, weight, _per_channel(bias, weight.shape[0]), *window, *activation)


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
        _convolve, "x", x, weight, bias, stride, padding, dilation, groups, padding_mode, fill,
        activation, layout, flip, dtype, exact,
    )  # fmt: skip


def _sizes(
    values: Any, kernel: Any, window: Window, output_padding: Any, wanted: Any
) -> tuple[Any, list[int]]:
    """The result's size, and the rows and columns that y lacks for it."""
    least = [(values[a] - 1) * window.stride[a] + window.excess(kernel, a) for a in (0, 1)]
    extra = _pair("output_padding", output_padding, 0)
    if wanted is not None and not isinstance(wanted, tuple | list):
        wanted = wanted, wanted
    size = transposed_size(least, window.stride, window.dilation, extra, wanted)
    return size, [n - have for n, have in zip(window.outputs(size, kernel), values, strict=True)]


_recall_sizes = remembered(_sizes, trusted=3)


def spread(
    y: Tensor,
    weight: Tensor,
    bias: Any,
    window: Window,
    output_padding: Any,
    output_size: Any = None,
) -> Tensor:
    """The transposed operator, given either way to name its size."""
    sizes = _sizes if is_recorded() else _recall_sizes
    size, missing = sizes(y.shape[2:], weight.shape[2:], window, output_padding, output_size)
    # With more output padding than stride, y stands for a larger one that ends in zeros.
    if missing[0] or missing[1]:
        y = torch.constant_pad_nd(y, (0, missing[1], 0, missing[0]))
    bias = _per_channel(bias, weight.shape[1] * window.groups)
    return convolutions.conv_transpose2d(y, weight, bias, size, *window)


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

    def run(y: Tensor, weight: Tensor, bias: Any, window: Window, *_: Any) -> Tensor:
        return spread(y, weight, bias, window, output_padding, output_size)

    return _apply(
        run, "y", y, weight, bias, stride, padding, dilation, groups, padding_mode, 0, None, layout,
        flip, dtype, exact,
    )  # fmt: skip
