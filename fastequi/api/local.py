"""A layer with a convolution's windows and none of its weight sharing."""

from typing import Any

from ..interop.arrays import as_array
from ..problem.options import ModeLike, PaddingLike, PairLike
from ..program import toolkit
from . import lazy
from .calls import operation

_connecting = operation(toolkit.locally_connected, lazy=lazy.locally_connected)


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
    weights = map(as_array, ("weight", "bias"), (weight,) if bias is None else (weight, bias))
    return _connecting(stride, padding, padding_mode, fill, layout, device).call((x, *weights))
