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
    groups, result_type, area = padded.shape[1] // inputs, padded.dtype, height * width
    is_broad = area > 256 and min(height, width) >= 8
    is_large = is_broad or area > 384
    is_compensated = is_large if result_type == "f8" else area > 16384 or height > 2048
    sum_type = np.dtype("f8") if is_large else result_type
    span = dilation * (height - 1) + 1, dilation * (width - 1) + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded.astype(sum_type), span, (2, 3))
    windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
    first_input = np.arange(outputs) // (outputs // groups) * inputs
    weight = weight.astype(sum_type)
    if is_compensated:
        most_channels, most_columns = inputs, width
    elif area <= 256:
        most_channels, most_columns = max(1, 128 // (height * width)), width
    else:
        most_channels, most_columns = 1, 1 if is_broad else max(1, 128 // height)

    total = sum_type.type(0)
    for channels in _runs(inputs, most_channels):
        for columns in _runs(width, most_columns):
            partial = low = sum_type.type(0)
            for c, v, u in ((c, v, u) for c in channels for v in columns for u in range(height)):
                taps = windows[..., u, v][:, first_input + c]
                factors = taps, weight[:, c, u, v, None, None]
                if is_compensated:
                    partial, low = _compensated(*factors, partial, low)
                else:
                    partial = _FMA[sum_type](*factors, partial)
            total = total + partial
    return (total + bias[:, None, None].astype(sum_type)).astype(result_type)


def _compensated(x, w, high, low):
    s = high + x * w
    z = s - high
    low = low + ((high - (s - z)) + _FMA[np.dtype("f8")](x, w, -z))
    low = np.where(np.isnan(low), 0, low)
    return s + low, low - ((s + low) - s)


def _runs(count, length):
    return [range(start, min(start + length, count)) for start in range(0, count, length)]
