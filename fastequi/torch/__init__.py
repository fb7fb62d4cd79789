"""Differentiable convolutions for PyTorch, and `convert`, which puts them into a model."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("fastequi.torch needs PyTorch: pip install 'fastequi[torch]'") from error

from .conversion import convert
from .functional import conv2d, conv_transpose2d
from .modules import Conv2d, empty_converted

__all__ = ["Conv2d", "conv2d", "conv_transpose2d", "convert", "empty_converted"]
