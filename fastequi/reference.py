"""A naive convolution to check the kernels against. It shares only argument checking with them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .interop.arrays import as_array, check_writable
from .interop.carriers import Carrier
from .problem import dtypes
from .problem.arrays import Array, spec
from .problem.geometry import Slide, has_channels_last
from .problem.meaning import refuse_loading, refuse_meaning
from .problem.options import Border, Options, PaddingLike, PairLike, convolution_options
from .program.convolution import whole_problem
from .program.missing import check_signs
from .program.steps import Call

_NUMPY_MODES = {"circular": "wrap", "replicate": "edge"}


def _of_rank(rank: int) -> Callable[..., Any]:
    def convolve(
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
        """fastequi's function of this name by `numpy.pad` and a float64 sum, always on the CPU."""
        options = convolution_options(rank, stride, padding, dilation, groups, **keywords)
        return _convolve(x, weight, bias, options, out)

    convolve.__name__ = convolve.__qualname__ = f"conv{rank}d"
    return convolve


conv1d, conv2d, conv3d = map(_of_rank, (1, 2, 3))


def _convolve(x: Any, weight: Any, bias: Any, options: Options, out: Any = None) -> Any:
    """Along any number of spatial axes."""
    refuse_loading("x", x)
    refuse_meaning("x", x, but_masks=options.nan_policy == "omit")
    given = Carrier("x", x)
    x, weight = as_array("x", given.values), as_array("weight", weight)
    bias = None if bias is None else as_array("bias", bias)
    if out is not None:
        check_writable(out)
    weights = tuple(spec(array) for array in (weight, bias) if array is not None)
    problem, _ = whole_problem(
        Call((spec(x),), weights, None if out is None else spec(out)), options
    )
    slides, types, rank = problem.slides, problem.types, options.rank
    if options.nan_policy == "omit":
        x = as_array("x", given.with_nans(types.precision))

    def widened(values: Any) -> Array:
        is_complex = np.iscomplexobj(values)
        rounded = np.asarray(values).astype(types.rounded if is_complex else types.precision)
        return rounded.astype(complex if is_complex else float)

    channels_last = has_channels_last(options.layout)
    x = np.moveaxis(x, -1, -1 - rank) if channels_last and x.ndim > rank else x
    (_, channels, *size), kernel = problem.out.shape, weight.shape[-rank:]
    images = math.prod(x.shape[: -1 - rank])
    with np.errstate(all="ignore"):
        padded = (
            widened(x)
            .reshape(images, *problem.x.shape[1:])
            .astype(complex if types.reads_complex else float)
        )
        for axis, slide in enumerate(slides, 2):
            padded = _pad(padded, axis, slide, widened)
        inputs = problem.x.shape.channels // problem.groups
        padded = padded.reshape(images, problem.groups, inputs, *padded.shape[2:])
        weight = widened(np.flip(weight, tuple(range(-rank, 0))) if options.flip else weight)
        weight = np.broadcast_to(weight, (channels, inputs, *kernel))
        weight = weight.reshape(problem.groups, -1, inputs, *kernel)

        def summed(values: Array) -> Any:
            y: Any = 0
            for tap in np.ndindex(kernel):
                cells: Any = [
                    slice(t * s.dilation, t * s.dilation + n * s.stride, s.stride)
                    for t, s, n in zip(tap, slides, size, strict=True)
                ]
                y = y + np.einsum("goc,ngc...->ngo...", weight[..., *tap], values[:, :, :, *cells])
            return y

        if options.nan_policy == "omit":
            check_signs(weight.reshape(channels, -1), 1)
            is_valid = ~np.isnan(padded)
            y = summed(np.where(is_valid, padded, 0)) / summed(is_valid) * summed(padded**0)
        else:
            y = summed(padded)
        offsets = widened(0 if bias is None else bias).reshape(-1, *[1] * rank)
        y = y.reshape(images, channels, *size) + offsets
        if options.activation:
            y = _activate(widened(y), options.activation, widened(options.slope))
        y = _to_type(widened(y).astype(types.rounded), types.result)

    y = (np.moveaxis(y, 1, -1) if channels_last else y).reshape(problem.out_shape)
    if out is None:
        return np.ascontiguousarray(y)
    out[...] = y
    return out


def _pad(x: Array, axis: int, slide: Slide, widened: Callable[[Any], Array]) -> Array:
    def margin(border: Border, cells: slice) -> Array:
        # Symmetric widths, since NumPy before 2.0 gets uneven ones wrong if they exceed the image.
        mode: Any = _NUMPY_MODES.get(border.mode, border.mode)
        taken = np.take(x, np.pad(np.arange(slide.size), widest, mode)[cells], axis)
        return np.full_like(taken, widened(border.fill)) if mode == "constant" else taken

    widest, (before, after) = max(slide.before, slide.after), slide.borders
    end = widest + slide.size
    margins = (
        margin(before, slice(widest - slide.before, widest)),
        margin(after, slice(end, end + slide.after)),
    )
    return np.concatenate([margins[0], x, margins[1]], axis)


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
