"""The toolkit's functions as a user of another library would write them.

`PEERS[library][function](call, x)` gives the call to time, whose result has NCHW's order of axes.
It raises `Unsupported` if the library cannot do it, or is far too slow at it to matter.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastequi.api.pooling import binomial_kernel
from fastequi.problem.arrays import Array

from ..problems.toolkit import Call
from ..problems.workloads import NUMPY_MODES
from .engines import require

Timed = Callable[[], Any]


def _axes(call: Call) -> tuple[int, int]:
    return (1, 2) if call.layout == "NHWC" else (2, 3)


def _padded(call: Call, x: Any, rows: Any, columns: Any) -> Any:
    """Of an array in the call's layout, NumPy's or Dask's."""
    widths, mode = [(0, 0)] * 4, NUMPY_MODES[call.mode]
    widths[_axes(call)[0]], widths[_axes(call)[1]] = rows, columns
    lowest = {"constant_values": -128 * (x.dtype.kind != "u")}  # below all of the data
    never_wins = call.function == "max_pool2d" and mode == "constant"
    return np.pad(x, widths, mode, **lowest if never_wins else {}) if any(rows + columns) else x


def _with_padding(call: Call, x: Any) -> Any:
    return call.to_nchw(_padded(call, x, *((pad, pad) for pad in call.pads)))


def _numpy_pool(call: Call, x: Array) -> Timed:
    """Down the columns and then across them, a slice for each tap."""
    require(math.prod(call.out) * sum(call.kernel) < 3e7, "less work")
    averages = call.function == "avg_pool2d"
    combine, dtype = (np.add, call.out_dtype) if averages else (np.maximum, x.dtype)

    def run() -> Array:
        y = _with_padding(call, x)
        for taps, stride, outputs in zip(call.kernel, call.strides, call.out[2:], strict=True):
            first, *rest = (y[:, :, tap::stride][:, :, :outputs] for tap in range(taps))
            y = combine(first, rest.pop(), dtype=dtype) if rest else first
            for term in rest:
                combine(y, term, y)
            y = y.swapaxes(2, 3)
        return np.divide(y, math.prod(call.kernel), y) if averages else y

    return run


def _numpy_global(call: Call, x: Any) -> Timed:
    return functools.partial(x.mean if "avg" in call.function else x.max, _axes(call))


def _numpy_translate(call: Call, x: Any) -> Timed:
    if call.mode == "circular":
        return lambda: call.to_nchw(np.roll(x, call.shift, _axes(call)))
    widths = [(max(step, 0), max(-step, 0)) for step in call.shift]
    kept = (slice(after, after + n) for (_, after), n in zip(widths, call.x[2:], strict=True))
    cells = (..., *kept)
    return lambda: call.to_nchw(_padded(call, x, *widths))[cells]


def _grids(call: Call, x: Any) -> Any:
    """An NCHW array or tensor as (images, channels, rows, row phase, columns, column phase)."""
    return x.reshape(*x.shape[:2], -1, call.stride, x.shape[3] // call.stride, call.stride)


def _numpy_downsample(call: Call, x: Array) -> Timed:
    grids, images = _grids(call, call.to_nchw(x)), np.arange(len(x))
    dtype = np.result_type(x.real, np.float32)

    def run() -> Any:
        sizes = abs(grids) if x.dtype.kind == "c" else grids.astype(dtype, copy=False)
        energy = np.einsum("ncipjq,ncipjq->npq", sizes, sizes).reshape(len(x), -1)
        rows, columns = np.divmod(energy.argmax(1), call.stride)
        return grids[images, :, :, rows, :, columns], np.stack([rows, columns], 1)

    return run


def _upsample(call: Call, y: Any, zeros: Callable[[Any], Any]) -> Timed:
    shape = *call.x[:2], *(side * call.stride for side in call.x[2:])
    phases, stride = call.phases(), call.stride

    def run() -> Any:
        x = zeros(shape)
        for n, (row, column) in enumerate(phases.tolist()):
            x[n, :, row::stride, column::stride] = y[n]
        return x

    return run


def _numpy_upsample(call: Call, y: Array) -> Timed:
    y = call.to_nchw(y)
    return _upsample(call, y, lambda shape: np.zeros_like(y, shape=shape))


def _numpy_local(call: Call, x: Array) -> Timed:
    weight = call.local_weight()
    matrices = weight.reshape(*weight.shape[:3], -1)

    def run() -> Array:
        cells = sliding_window_view(_with_padding(call, x), call.kernel, (2, 3))
        cells = cells[:, :, :: call.stride, :: call.stride].transpose(2, 3, 0, 1, 4, 5)
        columns = cells.reshape(*cells.shape[:3], -1).swapaxes(2, 3)
        return (matrices @ columns).transpose(3, 2, 0, 1)

    return run


def _torch(make: Callable[[Call, Any, Any], Timed]) -> Callable[[Call, Array], Timed]:
    """PyTorch holds NHWC memory as an NCHW tensor with permuted strides."""

    def peer(call: Call, x: Array) -> Timed:
        import torch

        return make(call, torch.from_numpy(call.to_nchw(x)), torch)

    return peer


def _torch_input(call: Call, x: Any, torch: Any) -> tuple[Callable[[], Any], Any]:
    """What makes x floating if it has to be and pads it, and the padding that is left to do."""
    require(call.mode != "symmetric" or not any(call.pads), "another mode")
    dtype = x.dtype if call.function == "max_pool2d" else getattr(torch, call.out_dtype.name)
    if call.mode == "zeros" or not any(call.pads):
        return (lambda: x) if dtype == x.dtype else (lambda: x.to(dtype)), call.pads
    widths = np.repeat(call.pads[::-1], 2).tolist()
    return lambda: torch.nn.functional.pad(x.to(dtype), widths, call.mode), 0


def _torch_pool(call: Call, x: Any, torch: Any) -> Timed:
    require(math.prod(call.out) * math.prod(call.kernel) < 1e8, "less work")
    require(not x.is_complex(), "a real type")
    # In channels-last memory, it counts a plane's cells in an integer as narrow as x.
    require(x.element_size() > 1 or x.is_contiguous(), "a wider type")
    pool, (given, pads) = getattr(torch.nn.functional, call.function), _torch_input(call, x, torch)
    geometry = call.kernel, call.strides, pads
    return lambda: pool(given(), *geometry)


def _torch_blur(call: Call, x: Any, torch: Any) -> Timed:
    kernel = torch.from_numpy(binomial_kernel(call.kernel).astype(call.out_dtype))
    weight, (given, pads) = kernel.repeat(call.x[1], 1, 1, 1), _torch_input(call, x, torch)
    return lambda: torch.nn.functional.conv2d(
        given(), weight, None, call.stride, pads, 1, len(weight)
    )


def _torch_global(call: Call, x: Any, torch: Any) -> Timed:
    if "max" in call.function:
        return functools.partial(x.amax, (2, 3))
    return functools.partial(x.mean, (2, 3), dtype=getattr(torch, call.out_dtype.name))


def _torch_translate(call: Call, x: Any, torch: Any) -> Timed:
    require(call.mode in ("circular", "zeros"), "another mode")
    if call.mode == "circular":
        return functools.partial(x.roll, call.shift, (2, 3))
    down, right = call.shift
    return functools.partial(torch.nn.functional.pad, x, (right, -right, down, -down))


def _torch_downsample(call: Call, x: Any, torch: Any) -> Timed:
    grids, images = _grids(call, x), torch.arange(len(x))

    def run() -> Any:
        squares = (grids.abs() if x.is_complex() else grids.float()).square()
        best = squares.sum((1, 2)).sum(2).flatten(1).argmax(1)
        rows, columns = best // call.stride, best % call.stride
        return grids[images, :, :, rows, :, columns], torch.stack([rows, columns], 1)

    return run


def _torch_upsample(call: Call, y: Any, torch: Any) -> Timed:
    memory = torch.channels_last if call.layout == "NHWC" else torch.contiguous_format
    return _upsample(
        call, y, lambda shape: torch.empty(shape, dtype=y.dtype, memory_format=memory).zero_()
    )


def _torch_local(call: Call, x: Any, torch: Any) -> Timed:
    matrices = torch.from_numpy(call.local_weight()).flatten(3).flatten(0, 1)
    (given, pads), shape = _torch_input(call, x, torch), call.out

    def run() -> Any:
        columns = torch.nn.functional.unfold(given(), call.kernel, 1, pads, call.stride)
        y = torch.bmm(matrices, columns.permute(2, 1, 0).contiguous())
        return y.permute(2, 1, 0).unflatten(2, shape[2:])

    return run


def _image_by_image(call: Call, x: Array, dtype: Any, into: Callable[..., Any], size: Any) -> Timed:
    """For OpenCV, whose images are planes, or have a few interleaved channels."""
    require(x.dtype.name in ("uint8", "float32", "float64"), "another type")
    is_interleaved = call.layout == "NHWC"
    require(call.x[1] <= 128 if is_interleaved else math.prod(call.x[:2]) <= 512, "fewer channels")
    images = list(np.ndindex(x.shape[: 1 if is_interleaved else 2]))
    shape = (len(x), *size, call.x[1]) if is_interleaved else (*call.x[:2], *size)

    def run() -> Array:
        y = np.empty(shape, dtype)
        for image in images:
            into(x[image], y[image])
        return call.to_nchw(y)

    return run


def _opencv_filter(call: Call, x: Array) -> Timed:
    """A filter at every pixel, of which a view keeps the strided ones."""
    import cv2

    require(call.mode != "circular" or not any(call.pads), "another mode")
    borders = {"zeros": "CONSTANT", "reflect": "REFLECT_101", "symmetric": "REFLECT"}
    border = getattr(cv2, f"BORDER_{borders.get(call.mode, 'REPLICATE')}")
    where = {"anchor": call.pads[::-1], "borderType": border}
    depth, window = cv2.CV_64F if x.dtype == float else cv2.CV_32F, np.ones(call.kernel, np.uint8)
    taps = binomial_kernel(call.kernel).sum(0)
    into = {
        "max_pool2d": lambda x, y: cv2.dilate(x, window, y, **where),
        "avg_pool2d": lambda x, y: cv2.boxFilter(x, depth, window.shape[::-1], y, **where),
        "blur_pool2d": lambda x, y: cv2.sepFilter2D(x, depth, taps, taps, y, **where),
    }[call.function]
    dtype = x.dtype if call.function == "max_pool2d" else call.out_dtype
    return _subsampled(call, _image_by_image(call, x, dtype, into, call.x[2:]))


def _subsampled(call: Call, filtered: Timed) -> Timed:
    rows, columns = (slice(0, n * s, s) for n, s in zip(call.out[2:], call.strides, strict=True))
    return lambda: filtered()[..., rows, columns]


def _opencv_average(call: Call, x: Array) -> Timed:
    import cv2

    if call.strides != call.kernel or x.dtype.kind != "f" or any(call.pads):
        return _opencv_filter(call, x)
    size = call.out[2:]
    cells = slice(size[0] * call.kernel[0]), slice(size[1] * call.kernel[1])
    return _image_by_image(
        call,
        x,
        x.dtype,
        lambda x, y: cv2.resize(x[cells], size[::-1], y, 0, 0, cv2.INTER_AREA),
        size,
    )


def _opencv_global_average(call: Call, x: Array) -> Timed:
    import cv2

    require(call.x[1] <= 4 and x.dtype.kind != "c" and x.dtype != np.float16, "a photo")
    if call.layout == "NHWC":
        return lambda: np.array([cv2.mean(image)[: call.x[1]] for image in x])
    return lambda: np.array([[cv2.mean(plane)[0] for plane in image] for image in x])


def _scipy_pool(call: Call, x: Array) -> Timed:
    """Its time does not grow with the window."""
    from scipy import ndimage

    require(max(call.kernel) >= 7 and max(call.strides) <= 3, "a large, overlapping window")
    require(x.dtype != np.float16 and x.size < 2e6, "another type, and fewer values")
    modes = {"reflect": "mirror", "symmetric": "reflect", "replicate": "nearest"}
    origin = [pad - side // 2 for pad, side in zip(call.pads, call.kernel, strict=True)]
    where = {"mode": modes.get(call.mode, NUMPY_MODES[call.mode]), "origin": origin, "axes": (2, 3)}
    if call.function == "max_pool2d":
        run = functools.partial(ndimage.maximum_filter, cval=-128 * (x.dtype.kind != "u"))
    else:
        run = functools.partial(ndimage.uniform_filter, output=call.out_dtype)
    return _subsampled(call, functools.partial(run, call.to_nchw(x), call.kernel, **where))


def _dask_pool(call: Call, x: Any) -> Timed:
    import dask.array

    reduce = np.max if call.function == "max_pool2d" else np.mean
    if call.strides == call.kernel and not any(call.pads):
        sides = dict(zip((2, 3), call.kernel, strict=True))
        return lambda: dask.array.coarsen(reduce, call.to_nchw(x), sides, trim_excess=True)
    require(math.prod(call.out) * math.prod(call.kernel) < 1e7, "less work")

    def run() -> Any:
        cells = sliding_window_view_of(_with_padding(call, x), call.kernel, (2, 3))
        return reduce(cells[:, :, :: call.strides[0], :: call.strides[1]], (4, 5))

    sliding_window_view_of = dask.array.lib.stride_tricks.sliding_window_view
    return run


def _both(kind: str, peer: Any) -> dict[str, Any]:
    return dict.fromkeys([kind.format("max"), kind.format("avg")], peer)


PEERS: dict[str, dict[str, Callable[[Call, Any], Timed]]] = {
    "torch": {
        **_both("{}_pool2d", _torch(_torch_pool)),
        **_both("global_{}_pool2d", _torch(_torch_global)),
        "blur_pool2d": _torch(_torch_blur),
        "translate": _torch(_torch_translate),
        "polyphase_downsample2d": _torch(_torch_downsample),
        "polyphase_upsample2d": _torch(_torch_upsample),
        "locally_connected2d": _torch(_torch_local),
    },
    "numpy": {
        **_both("{}_pool2d", _numpy_pool),
        **_both("global_{}_pool2d", _numpy_global),
        "translate": _numpy_translate,
        "polyphase_downsample2d": _numpy_downsample,
        "polyphase_upsample2d": _numpy_upsample,
        "locally_connected2d": _numpy_local,
    },
    "opencv": {
        "max_pool2d": _opencv_filter,
        "avg_pool2d": _opencv_average,
        "blur_pool2d": _opencv_filter,
        "global_avg_pool2d": _opencv_global_average,
    },
    "scipy": _both("{}_pool2d", _scipy_pool),
    "dask.array": {
        **_both("{}_pool2d", _dask_pool),
        **_both("global_{}_pool2d", _numpy_global),
        "translate": _numpy_translate,
    },
}
