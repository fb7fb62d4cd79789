"""Local, global and blur pooling."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from ..problem.arrays import Array
from ..problem.options import ModeLike, PaddingLike, Pair, PairLike, pair
from ..program import toolkit
from . import lazy
from .calls import operation
from .convolution import conv2d
from .recall import remembered

_pooling = operation(toolkit.pool, lazy=lazy.windows)
_pooling_planes = operation(toolkit.global_pool, lazy=lazy.whole_planes)


def max_pool2d(
    x: Any,
    kernel_size: PairLike,
    stride: PairLike | None = None,
    padding: PaddingLike = None,
    *,
    padding_mode: ModeLike | None = None,
    fill: float = 0,
    layout: str | None = None,
    device: str | None = None,
) -> Any:
    """The largest value in each window, in the type of `x`; NaN if the window holds one.

    `stride` defaults to `kernel_size`. With no `padding_mode`, padding never wins, as in PyTorch.
    The other arguments are `conv2d`'s.
    """
    return _pooling("max", kernel_size, stride, padding, padding_mode, fill, layout, device).call(
        (x,)
    )


def avg_pool2d(
    x: Any,
    kernel_size: PairLike,
    stride: PairLike | None = None,
    padding: PaddingLike = None,
    *,
    padding_mode: ModeLike | None = None,
    fill: complex = 0,
    layout: str | None = None,
    device: str | None = None,
) -> Any:
    """The sum of each window, divided by its area.

    `stride` defaults to `kernel_size`. With no `padding_mode`, padding counts as zeros, as in
    PyTorch. The other arguments are `conv2d`'s.
    """
    return _pooling(
        "average", kernel_size, stride, padding, padding_mode, fill, layout, device
    ).call((x,))


def global_avg_pool2d(x: Any, *, layout: str | None = None, device: str | None = None) -> Any:
    """The mean over both spatial axes, which are dropped.

    The sum does not depend on the order of the cells, so every circular shift gives the same bits.
    """
    return _pooling_planes("global average", layout, device).call((x,))


def global_max_pool2d(x: Any, *, layout: str | None = None, device: str | None = None) -> Any:
    """The largest value over both spatial axes, which are dropped; NaN if there is one."""
    return _pooling_planes("global max", layout, device).call((x,))


def blur_pool2d(
    x: Any,
    kernel_size: PairLike = 3,
    stride: PairLike = 2,
    padding_mode: ModeLike = "reflect",
    *,
    padding: PaddingLike = None,
    fill: complex = 0,
    layout: str | None = None,
    device: str | None = None,
) -> Any:
    """Filter each channel with a binomial low-pass kernel, then subsample (BlurPool, Zhang 2019).

    `padding` is "same" unless given. The other arguments are `conv2d`'s.
    """
    return conv2d(
        x,
        _blur_kernel(kernel_size),
        None,
        stride,
        "same" if padding is None else padding,
        padding_mode=padding_mode,
        fill=fill,
        layout=layout,
        device=device,
    )


_LONGEST_BLUR = 1024


@lru_cache(16)
def binomial_kernel(size: Pair) -> Array:
    """The outer product of two rows of Pascal's triangle, scaled to sum to one."""
    if max(size) > _LONGEST_BLUR:
        raise ValueError(f"kernel_size must be at most {_LONGEST_BLUR}, got {size}")
    rows, columns = ([math.comb(n - 1, k) / 2 ** (n - 1) for k in range(n)] for n in size)
    kernel = np.outer(rows, columns)
    kernel.flags.writeable = False
    return kernel


_blur_kernel = remembered(lambda size: binomial_kernel(pair("kernel_size", size)))
