"""Fast 2D convolution on Numba, translation equivariant to the last bit."""

from . import reference
from .cuda import cuda_available
from .functional import conv2d
from .layer import Conv2d, Plan
from .threads import get_num_threads, set_num_threads

__version__ = "0.1.0"
__all__ = [
    "Conv2d",
    "Plan",
    "conv2d",
    "cuda_available",
    "get_num_threads",
    "reference",
    "set_num_threads",
]
