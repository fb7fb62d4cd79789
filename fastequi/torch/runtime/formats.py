"""The memory format that PyTorch's layers give their results, on which `.view` depends."""

import torch
from torch import Tensor

from ..internals import is_transformed, sizes


def is_channels_last(x: Tensor) -> bool:
    """How PyTorch reads a tensor's strides. `is_contiguous` ignores those of axes of size 1."""
    strides = x.stride()
    if len(strides) != 4 or strides[1] > strides[3] or strides[1] == 0:
        return False
    (n, c, h, w), (image, channel, row, column) = sizes(x), strides
    is_ordered = column >= c * channel and row >= w * column and image >= h * row
    return is_ordered and n > 0 and h * row != channel


def in_format(x: Tensor, channels_last: bool) -> Tensor:
    form = torch.channels_last if channels_last else torch.contiguous_format
    if channels_last and is_transformed():  # vmap has only the one format
        return x
    x = x.contiguous(memory_format=form)
    return x if is_channels_last(x) == channels_last else x.clone(memory_format=form)
