"""Differentiable convolutions for PyTorch, and `convert`, which puts them into a model."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("fastequi.torch needs PyTorch: pip install 'fastequi[torch]'") from error

from .conversion import convert
from .functional import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from .modules import Conv1d, Conv2d, Conv3d, empty_converted

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "empty_converted",
]
