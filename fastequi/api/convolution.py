"""`conv1d`, `conv2d` and `conv3d`: the calls that take their weights every time."""

from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from ..interop.arrays import as_operand
from ..problem.options import ActivationLike, FillLike, ModeLike, PaddingLike, PairLike
from ..program.convolution import convolution
from . import lazy
from .ranks import by_rank, of_rank

CONVOLVING = by_rank(convolution, lazy=lazy.convolve)
convolving = CONVOLVING[2]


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
    fill: FillLike = 0,
    activation: ActivationLike = None,
    layout: str | None = None,
    flip: bool = False,
    dtype: DTypeLike | None = None,
    exact: bool = True,
    device: str | None = None,
    nan_policy: str = "propagate",
    stream: Any = None,
    out: Any = None,
) -> Any:
    """Correlate `x` with `weight`, as `torch.nn.functional.conv2d` does.

    `y[n,o,i,j] = activation(bias[o] + sum(weight[o,c,u,v] * xpad[n, c, s*i + d*u, s*j + d*v]))`

    Args:
        x: (N, C, H, W), (C, H, W) or (H, W); with `layout="NHWC"` the channels come last.
            Further leading axes are batches too.
        weight: (O, C/groups, kH, kW), or (kH, kW) to filter each channel separately.
        bias: a scalar, or one value for each output channel.
        stride, dilation: an integer or a pair.
        padding: an integer, (h, w), ((top, bottom), (left, right)), "valid", "same" or "full".
            None is 0 with "zeros" and "same" with any other mode.
        padding_mode: "zeros", "constant" (uses `fill`), "circular", "reflect", "symmetric",
            "replicate", or a pair for (rows, columns), each of which may be a pair for its sides.
        fill: a number, or one for each axis or side, in the same form.
        activation: "relu", "leaky_relu", ("leaky_relu", slope), "sigmoid", "tanh", "silu", "gelu".
        flip: turn the kernel by 180 degrees, for a true convolution.
        dtype: the result's type. Integer types round and saturate.
        exact: False permits faster algorithms whose rounding depends on position.
        device: None (where `x` lives), "cpu", "cuda", "cuda:N" or "auto".
        nan_policy: "omit" leaves NaN and masked cells out, and scales the other weights up.
        stream: the CUDA stream to run on.
        out: an array of the result's shape and type, which is filled and returned.
    """
    if type(weight) is list:  # as a kernel is often written
        weight = as_operand("weight", weight)
    return convolving(
        stride, padding, dilation, groups, padding_mode, fill, activation, layout, flip, dtype,
        exact, device, nan_policy,
    ).call((x, weight) if bias is None else (x, weight, bias), out, stream)  # fmt: skip


conv1d = of_rank(
    conv2d,
    1,
    """`conv2d` along one axis.

    x is (N, C, L), (C, L) or (L,), or has its channels last with `layout="NLC"`. The weight is
    (O, C/groups, k), or (k,) to filter each channel separately.
    """,
    convolving=CONVOLVING[1],
)
conv3d = of_rank(
    conv2d,
    3,
    """`conv2d` along three axes.

    x is (N, C, D, H, W), (C, D, H, W) or (D, H, W), or has its channels last with `layout="NDHWC"`.
    The weight is (O, C/groups, kD, kH, kW), or (kD, kH, kW) to filter each channel separately.
    """,
    convolving=CONVOLVING[3],
)
