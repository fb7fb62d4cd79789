"""A naive convolution to check the kernels against. It shares only argument checking with them."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .interop.arrays import as_array, check_writable
from .problem import dtypes
from .problem.arrays import Array, spec
from .problem.convolution import describe
from .problem.geometry import Slide
from .problem.meaning import refuse_loading
from .problem.options import PaddingLike, PairLike, parse_options

_NUMPY_MODES = {"circular": "wrap", "replicate": "edge"}


def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PairLike = 1,
    padding: PaddingLike = None,
    dilation: PairLike = 1,
    groups: int = 1,
    *,
    out: Any = None,
    stream: Any = None,
    **keywords: Any,
) -> Any:
    """`fastequi.conv2d` by `numpy.pad` and a float64 sum over the taps, always on the CPU."""
    refuse_loading("x", x)
    x, weight = as_array("x", x), as_array("weight", weight)
    bias = None if bias is None else as_array("bias", bias)
    options = parse_options(stride, padding, dilation, groups, **keywords)
    if out is not None:
        check_writable(out)
    bias_spec, out_spec = (None if array is None else spec(array) for array in (bias, out))
    problem = describe(spec(x), spec(weight), bias_spec, options, out_spec)
    rows, columns, types = problem.rows, problem.columns, problem.types

    def widened(values: Any) -> Array:
        is_complex = np.iscomplexobj(values)
        rounded = np.asarray(values).astype(types.rounded if is_complex else types.precision)
        return rounded.astype(complex if is_complex else float)

    channels_last = options.layout == "NHWC"
    x = np.moveaxis(x, -1, -3) if channels_last and x.ndim > 2 else x
    images, channels, height, width = problem.out.shape
    with np.errstate(all="ignore"):
        padded = (
            widened(x).reshape(problem.x.shape).astype(complex if types.reads_complex else float)
        )
        for axis, slide in ((2, rows), (3, columns)):
            padded = _pad(padded, axis, slide, widened(slide.fill))
        padded = padded.reshape(
            images, problem.groups, problem.x.shape.channels // problem.groups, *padded.shape[2:]
        )
        weight = widened(weight[..., ::-1, ::-1] if options.flip else weight)
        weight = np.broadcast_to(weight, (channels, padded.shape[2], rows.taps, columns.taps))
        weight = weight.reshape(problem.groups, -1, *weight.shape[1:])

        y: Any = 0
        for u, v in np.ndindex(rows.taps, columns.taps):
            window = padded[
                ..., u * rows.dilation :: rows.stride, v * columns.dilation :: columns.stride
            ]
            y = y + np.einsum("goc,ngcij->ngoij", weight[..., u, v], window[..., :height, :width])
        y = y.reshape(problem.out.shape) + widened(0 if bias is None else bias).reshape(-1, 1, 1)
        if options.activation:
            y = _activate(widened(y), options.activation, widened(options.slope))
        y = _to_type(widened(y).astype(types.rounded), types.result)

    y = (np.moveaxis(y, 1, -1) if channels_last else y).reshape(problem.out_shape)
    if out is None:
        return np.ascontiguousarray(y)
    out[...] = y
    return out


def _pad(x: Array, axis: int, slide: Slide, fill: Array) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = slide.before, slide.after
    if slide.mode == "constant":
        return np.pad(x, widths, constant_values=fill)
    mode: Any = _NUMPY_MODES.get(slide.mode, slide.mode)
    # Symmetric widths, since NumPy before 2.0 gets uneven ones wrong when they exceed the image.
    widest = max(widths[axis])
    indices = np.pad(np.arange(slide.size), widest, mode)[widest - slide.before :][: slide.padded]
    return np.take(x, indices, axis)


def _activate(y: Array, name: str, slope: Array) -> Any:
    if name == "relu":
        return np.maximum(y, 0)
    if name == "leaky_relu":
        return np.where(y < 0, y * slope, y)
    if name == "tanh":
        return np.tanh(y)
    if name == "gelu":
        gate = np.vectorize(math.erfc, otypes=[float])(-y / math.sqrt(2)) / 2
    else:
        gate = np.exp(np.minimum(y, 0)) / (1 + np.exp(-abs(y)))
    return gate if name == "sigmoid" else np.where(gate == 0, 0, y * gate)


def _to_type(y: Array, dtype: dtypes.DType) -> Array:
    if dtype.kind not in "iu":
        return y
    limits = np.iinfo(dtype)
    whole = np.rint(np.nan_to_num(y.astype(float)))
    result: Array = np.clip(whole, limits.min, None).astype(dtype)
    result[whole >= limits.max] = limits.max
    return result
