"""Describe a pair of images to the kernels that use `kernels/cuda/images.py`."""

import math

import numpy as np

from ..kernels.cuda.images import Edge, Fill, Frame, Style, WindowStyle
from ..kernels.rules import padding
from ..problem.arrays import View, read_formats
from ..problem.dtypes import DType, Types, format_of
from ..problem.geometry import Slide, pointwise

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
    windows, edges, depth = [], [], x.depth
    for slide in (*slides, depth.slide if depth else pointwise(1)):
        fills = [
            Fill(*(bits(part, types.precision, sum_type) for part in (fill.real, fill.imag)))
            for _, fill in slide.borders
        ]
        mode = padding.mode_number(slide.mode)
        windows.append(
            WindowStyle(slide.taps, slide.stride, slide.dilation, mode, bool(slide.sides))
        )
        edges.append(Edge(slide.size, slide.before, slide.outputs, *fills))
    numbers = [
        2 * math.prod(out.shape) + _OVERHANG,
        64 * out.shape.channels,  # bytes in a row of packed weights, at most
        2 * x.shape.channels * slides[0].taps * slides[1].taps + _OVERHANG,
        *(slide.padded + _OVERHANG * (slide.stride + slide.dilation) for slide in slides),
        depth.slide.padded + _OVERHANG * depth.slide.stride if depth else 0,
        *map(abs, x.strides[1:] + out.strides[1:]),
    ]
    style = Style(
        windows[0],
        windows[1],
        windows[2] if depth else None,
        depth.channels if depth else 0,
        read_formats(x, types.precision, sum_type),
        1 + types.reads_complex,
        x.dtype.kind == "c",
        activation,
        tuple(map(format_of, (types.precision, types.rounded, out.dtype))),
        1 + types.is_complex,
        max(numbers) >= 2**31,
    )
    frame = Frame(
        x=x.strides,
        out=out.strides,
        images=out.shape.images,
        rows=edges[0],
        columns=edges[1],
        depth=edges[2],
        depth_stride=depth.stride if depth else 0,
        volume_stride=depth.volume_stride if depth else 0,
        slope=bits(slope, types.precision),
    )
    return style, frame
