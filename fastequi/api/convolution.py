"""`conv2d`: the call that takes its weights every time."""

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from ..interop.arrays import as_operand
from ..problem.options import ActivationLike, ModeLike, PaddingLike, PairLike
from ..program.convolution import convolution
from . import lazy
from .calls import operation

convolving = operation(convolution, lazy=lazy.convolve)


def conv2d(
    x: Any,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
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
    dtype: DTypeLike | None = None,
    exact: bool = True,
    device: str | None = None,
    stream: Any = None,
    out: Any = None,
) -> Any:
    """Correlate `x` with `weight`, as `torch.nn.functional.conv2d` does.

    `y[n,o,i,j] = activation(bias[o] + sum(weight[o,c,u,v] * xpad[n, c, s*i + d*u, s*j + d*v]))`

    Args:
        x: (N, C, H, W), (C, H, W) or (H, W); with `layout="NHWC"` the channels come last.
        weight: (O, C/groups, kH, kW), or (kH, kW) to filter each channel separately.
        bias: a scalar, or one value for each output channel.
        stride, dilation: an integer or a pair.
        padding: an integer, (h, w), ((top, bottom), (left, right)), "valid", "same" or "full".
            None is 0 with "zeros" and "same" with any other mode.
        padding_mode: "zeros", "constant" (uses `fill`), "circular", "reflect", "symmetric",
            "replicate", or a pair for (rows, columns).
        activation: "relu", "leaky_relu", ("leaky_relu", slope), "sigmoid", "tanh", "silu", "gelu".
        flip: turn the kernel by 180 degrees, for a true convolution.
        dtype: the result's type. Integer types round and saturate.
        exact: False permits faster algorithms whose rounding depends on position.
        device: None (where `x` lives), "cpu", "cuda", "cuda:N" or "auto".
        stream: the CUDA stream to run on.
        out: an array of the result's shape and type, which is filled and returned.
    """
    if type(weight) is list:  # as a kernel is often written
        weight = as_operand("weight", weight)
    return convolving(
        stride, padding, dilation, groups, padding_mode, fill, activation, layout, flip, dtype,
        exact, device,
    ).call((x, weight) if bias is None else (x, weight, bias), out, stream)  # fmt: skip
