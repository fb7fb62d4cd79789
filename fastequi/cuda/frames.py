"""Describe a pair of images to the kernels that use `kernels/cuda/images.py`."""

import math

import numpy as np

from ..kernels.cuda.images import Edge, Frame, Style, WindowStyle
from ..kernels.rules import padding
from ..problem.arrays import View
from ..problem.dtypes import DType, Types, format_of
from ..problem.geometry import Slide

_OVERHANG = 1024  # no tile reaches further past the end of an axis


def bits(value: float, *dtypes: DType) -> int:
    """A float as an argument, rounded to each type in turn. See `block.from_bits`."""
    array = np.array(value)
    with np.errstate(over="ignore"):
        for dtype in dtypes:
            array = array.astype(dtype)
    return int(array.view(f"i{array.itemsize}"))


def style_and_frame(
    x: View,
    out: View,
    slides: tuple[Slide, ...],
    types: Types,
    sum_type: DType,
    activation: str | None = None,
    slope: float = 0.0,
) -> tuple[Style, Frame]:
    """The part that is compiled in, and the part that is an argument."""
    windows, edges = [], []
    for slide in slides:
        mode, fill = padding.mode_number(slide.mode), slide.fill
        windows.append(WindowStyle(slide.taps, slide.stride, slide.dilation, mode))
        fills = (bits(part, types.precision, sum_type) for part in (fill.real, fill.imag))
        edges.append(Edge(slide.size, slide.before, slide.outputs, *fills))
    numbers = [
        2 * math.prod(out.shape) + _OVERHANG,
        64 * out.shape.channels,  # bytes in a row of packed weights, at most
        2 * x.shape.channels * slides[0].taps * slides[1].taps + _OVERHANG,
        *(slide.padded + _OVERHANG * (slide.stride + slide.dilation) for slide in slides),
        *map(abs, x.strides[1:] + out.strides[1:]),
    ]
    style = Style(
        windows[0],
        windows[1],
        tuple(map(format_of, (x.dtype, types.precision, sum_type))),
        1 + types.reads_complex,
        x.dtype.kind == "c",
        activation,
        tuple(map(format_of, (types.precision, types.rounded, out.dtype))),
        1 + types.is_complex,
        max(numbers) >= 2**31,
    )
    slope_bits = bits(slope, types.precision)
    return style, Frame(x.strides, out.strides, out.shape.images, edges[0], edges[1], slope_bits)
