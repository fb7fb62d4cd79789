"""The transposed convolutions, and the gradients in the weight."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, DTypeLike

from ..interop.regridding import from_centres
from ..problem.options import ActivationLike, FillLike, ModeLike, PaddingLike, PairLike
from ..program.reduction import weight_gradient
from ..program.transposition import transposition
from .ranks import by_rank, of_rank

TRANSPOSING = by_rank(transposition, names=("y", "weight", "bias"), regrid=from_centres)
_DIFFERENTIATING = by_rank(weight_gradient, names=("x", "grad_output"), inputs=2)
transposing, _differentiating = TRANSPOSING[2], _DIFFERENTIATING[2]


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
    fill: FillLike = 0,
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
    return transposing(
        output_padding, output_size, stride, padding, dilation, groups, padding_mode, fill,
        activation, layout, flip, dtype, exact, device,
    ).call((y, weight) if bias is None else (y, weight, bias), out, stream)  # fmt: skip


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
    fill: FillLike = 0,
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
    return _differentiating(
        weight_shape, stride, padding, dilation, groups, padding_mode, fill, None, layout, flip,
        dtype, exact, device,
    ).call((x, grad_output), out, stream)  # fmt: skip


conv_transpose1d, conv_transpose3d = (
    of_rank(conv_transpose2d, n, f"`conv_transpose2d` for `conv{n}d`.", transposing=TRANSPOSING[n])
    for n in (1, 3)
)
conv1d_weight_grad, conv3d_weight_grad = (
    of_rank(
        conv2d_weight_grad,
        n,
        f"`conv2d_weight_grad` for `conv{n}d`.",
        _differentiating=_DIFFERENTIATING[n],
    )
    for n in (1, 3)
)
