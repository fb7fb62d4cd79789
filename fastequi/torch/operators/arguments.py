"""Bring tensors to the types and sizes that the operators take."""

from typing import Any

import torch
from torch import Tensor

from ...api.recall import remembered
from ...problem import dtypes
from ...problem.gradients import transposed_size
from ...problem.options import sizes as parse_sizes
from ..internals import constant, is_exported_to_onnx, is_recorded, is_traced, sizes
from . import convolutions
from .window import WindowParams

_parse_sizes = constant(lambda *arguments: parse_sizes(*arguments))


@constant
def _result_type(x: Any, weight: Any, bias: Any, fill: complex, wanted: Any) -> torch.dtype:
    x, weight = dtypes.of_torch("x", x), dtypes.of_torch("weight", weight)
    bias = bias and dtypes.of_torch("bias", bias)
    result = dtypes.resolve(x, weight, bias, fill, wanted and dtypes.requested(wanted)).result
    if dtypes.kind(result) not in "fc":
        raise TypeError(f"dtype={wanted} has no gradient; use a floating type, or fastequi.conv2d")
    return getattr(torch, result.name)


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


def per_channel(bias: Tensor | None, channels: int) -> Tensor | None:
    return bias.expand(channels) if bias is not None and bias.dim() == 0 else bias


def _transposed_sizes(
    given: Any, kernel: Any, window: WindowParams, output_padding: Any, wanted: Any
) -> tuple[Any, list[int]]:
    """The result's size, and the cells that y lacks for it along each axis."""
    rank = window.rank
    least = [(given[a] - 1) * window.stride[a] + window.excess(kernel, a) for a in range(rank)]
    extra = _parse_sizes("output_padding", output_padding, rank, 0)
    if wanted is not None and not isinstance(wanted, tuple | list):
        wanted = (wanted,) * rank
    if wanted is not None and len(wanted) != rank:
        raise ValueError(
            f"output_size must be the result's whole shape or its last {rank} sizes, got {wanted}"
        )
    size = transposed_size(least, window.stride, window.dilation, extra, wanted)
    return size, [n - have for n, have in zip(window.outputs(size, kernel), given, strict=True)]


_recall_sizes = remembered(_transposed_sizes, trusted=3)


def convolve_transposed(
    y: Tensor,
    weight: Tensor,
    bias: Any,
    window: WindowParams,
    output_padding: Any,
    output_size: Any = None,
) -> Tensor:
    """The transposed operator, given either way to name its size."""
    given, (_, outputs, *kernel) = sizes(y)[2:], sizes(weight)
    find = _transposed_sizes if is_recorded() else _recall_sizes
    size, missing = find(given, tuple(kernel), window, output_padding, output_size)
    # With more output padding than stride, y stands for a larger one that ends in zeros.
    if any(missing):
        y = torch.constant_pad_nd(y, [width for cells in missing[::-1] for width in (0, cells)])
    bias = per_channel(bias, outputs * window.groups)
    if is_traced() and not is_exported_to_onnx():
        extra = [n - m * step for n, m, step in zip(size, sizes(y)[2:], window.stride, strict=True)]
        return convolutions.TRACED_TRANSPOSE[window.rank](
            y, weight, bias, extra, *window.arguments()
        )
    return convolutions.conv_transpose(y, weight, bias, size, window)
