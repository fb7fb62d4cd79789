"""The linear filters of `scipy.ndimage`, faster, and translation equivariant to the last bit.

    from fastequi import ndimage

The arguments are SciPy's, with `conv2d`'s `exact`, `device` and `nan_policy` as further keywords.
docs/ndimage.md lists the differences.
"""

from typing import TYPE_CHECKING, Any

from .functions import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    gaussian_gradient_magnitude,
    gaussian_laplace,
    laplace,
    prewitt,
    sobel,
    uniform_filter,
    uniform_filter1d,
)

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "laplace",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]

if not TYPE_CHECKING:  # a type checker would take every name for granted

    def __getattr__(name: str) -> Any:
        raise AttributeError(
            f"{__name__} has no {name!r}, only {', '.join(__all__)}. "
            "Take SciPy's other functions from scipy.ndimage"
        )


def __dir__() -> list[str]:
    return __all__
