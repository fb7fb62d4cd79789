"""The order of summation that docs/exactness.md states, in NumPy and the C library's `fma`."""

import ctypes
import ctypes.util

import numba
import numpy as np

_libm = ctypes.CDLL(ctypes.util.find_library("m") or "ucrtbase")
_fmaf = ctypes.CFUNCTYPE(*[ctypes.c_float] * 4)(("fmaf", _libm))
_fma = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", _libm))
_FMA = {
    np.dtype("f4"): numba.vectorize(["f4(f4, f4, f4)"])(lambda a, b, c: _fmaf(a, b, c)),
    np.dtype("f8"): numba.vectorize(["f8(f8, f8, f8)"])(lambda a, b, c: _fma(a, b, c)),
}


def modelled_conv2d(padded, weight, bias, stride=1, dilation=1):
    """Of a padded NCHW array and a 4-D weight of the same real type."""
    outputs, inputs, height, width = weight.shape
    is_large = height * width > 256 and min(height, width) >= 8
    groups, result_type = padded.shape[1] // inputs, padded.dtype
    sum_type = np.dtype("f8") if is_large else result_type
    span = dilation * (height - 1) + 1, dilation * (width - 1) + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded.astype(sum_type), span, (2, 3))
    windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
    first_input = np.arange(outputs) // (outputs // groups) * inputs
    weight = weight.astype(sum_type)
    if height * width <= 256:
        most_channels, most_columns = max(1, 128 // (height * width)), width
    else:
        most_channels, most_columns = 1, 1 if is_large else max(1, 128 // height)

    total = sum_type.type(0)
    for channels in _runs(inputs, most_channels):
        for columns in _runs(width, most_columns):
            partial = sum_type.type(0)
            for c, v, u in ((c, v, u) for c in channels for v in columns for u in range(height)):
                taps = windows[..., u, v][:, first_input + c]
                partial = _FMA[sum_type](taps, weight[:, c, u, v, None, None], partial)
            total = total + partial
    return (total + bias[:, None, None].astype(sum_type)).astype(result_type)


def _runs(count, length):
    return [range(start, min(start + length, count)) for start in range(0, count, length)]
