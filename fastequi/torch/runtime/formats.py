"""The memory format that PyTorch's layers give their results, on which `.view` depends."""

import torch
from torch import Tensor

from ..internals import is_transformed, sizes


def is_channels_last(x: Tensor) -> bool:
    """How PyTorch reads a tensor's strides. `is_contiguous` ignores those of axes of size 1."""
    strides = x.stride()
    if strides[1] > strides[3] or strides[1] == 0:
        return False
    shape, least = sizes(x), 0
    for axis in (1, 3, 2, 0):
        if shape[axis] == 0 or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def in_format(x: Tensor, channels_last: bool) -> Tensor:
    if not channels_last and x.is_contiguous() and not is_channels_last(x):
        return x
    if is_transformed():  # vmap has no memory formats
        return x
    form = torch.channels_last if channels_last else torch.contiguous_format
    x = x.contiguous(memory_format=form)
    return x if is_channels_last(x) == channels_last else x.clone(memory_format=form)
