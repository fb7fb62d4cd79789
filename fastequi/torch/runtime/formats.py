"""The memory format that PyTorch's layers give their results, on which `.view` depends."""

import torch
from torch import Tensor

from ...interop.pytorch import CHANNELS_LAST
from ..internals import is_transformed, sizes


def is_channels_last(x: Tensor) -> bool:
    """How PyTorch reads a tensor's strides. `is_contiguous` ignores those of axes of size 1."""
    strides = x.stride()
    if len(strides) not in CHANNELS_LAST or strides[1] > strides[-1] or strides[1] == 0:
        return False
    shape, least = sizes(x), 0
    for axis in (1, *range(len(strides) - 1, 1, -1)):
        if strides[axis] < least:
            return False
        least = strides[axis] * shape[axis]
    return strides[0] >= least and shape[0] > 0 and least != strides[1]


def in_format(x: Tensor, channels_last: bool) -> Tensor:
    form = CHANNELS_LAST[x.dim()] if channels_last else torch.contiguous_format
    if channels_last and is_transformed():  # vmap has only the one format
        return x
    x = x.contiguous(memory_format=form) if channels_last else x.contiguous()
    return x if is_channels_last(x) == channels_last else x.clone(memory_format=form)
