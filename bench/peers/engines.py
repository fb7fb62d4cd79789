"""fastequi and its peers behind one signature: NumPy in, NumPy out, in the workload's layout.

`ENGINES[name](workload, weight, bias)` gives a function of x, or raises `Unsupported`. A peer that
is not installed raises `ImportError`.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import fastequi
from fastequi.problem.arrays import Array

from ..problems.workloads import NUMPY_MODES, Workload

Run = Callable[[Array], Array]
Engine = Callable[[Workload, Array, Array | None], Run]
_LARGEST_DIRECT_KERNEL = 31 * 31  # beyond it, deep-learning libraries take seconds a call


class Unsupported(Exception):
    """The engine cannot run this workload, or is far too slow on it to matter."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(f"needs {what}")


def _on_four_axes(work: Workload, weight: Array) -> Array:
    return np.array(np.broadcast_to(weight, work.full_weight), order="C")


def _function(work: Workload, weight: Array, bias: Array | None) -> Run:
    options, conv2d = work.options, fastequi.conv2d
    return lambda x: conv2d(x, weight, bias, **options)


def _layer(work: Workload, weight: Array, bias: Array | None, exact: bool = True) -> Run:
    return fastequi.Conv2d(weight, bias, exact=exact, **work.options)


def _reference(work: Workload, weight: Array, bias: Array | None) -> Run:
    require(work.flops < 5e8, "less work")
    return lambda x: fastequi.reference.conv2d(x, weight, bias, **work.options)


def torch_function(work: Workload, weight: Array, bias: Array | None) -> Callable[[Any], Any]:
    """Of a tensor, whose shape is (N, C, H, W) in both layouts."""
    import torch
    from torch.nn import functional

    require(math.prod(work.kernel) <= _LARGEST_DIRECT_KERNEL, "a smaller kernel")
    require(work.mode != "symmetric", "another mode")
    require(work.mode in ("zeros", "replicate") or np.less(work.pads, work.x[2:]).all(), "room")
    channels_last, pads_itself = work.layout == "NHWC", work.mode == "zeros"
    kernel = torch.from_numpy(_on_four_axes(work, weight))
    kernel = kernel.to(memory_format=torch.channels_last) if channels_last else kernel
    offsets = None if bias is None else torch.from_numpy(bias)
    rows, columns = work.pads
    geometry = work.strides, work.pads if pads_itself else 0, work.dilations, work.full_groups
    activate = work.activation and getattr(functional, work.activation)
    if work.activation in ("relu", "leaky_relu", "silu"):
        activate = functools.partial(activate, inplace=True)
    converts = work.out_dtype != work.dtype

    def run(y: Any) -> Any:
        if converts:
            y = y.to(kernel.dtype)
        if not pads_itself:
            y = functional.pad(y, (columns, columns, rows, rows), work.mode)
        y = functional.conv2d(y, kernel, offsets, *geometry)
        return activate(y) if activate else y

    return run


def _torch(work: Workload, weight: Array, bias: Array | None) -> Run:
    from torch import from_numpy

    run = torch_function(work, weight, bias)
    return lambda x: work.from_nchw(run(from_numpy(work.to_nchw(x))).numpy())


def _onnx_model(work: Workload, weight: Array, bias: Array | None, transposes: bool) -> bytes:
    from onnx import numpy_helper, parser

    require(work.out_dtype == np.float32, "float32")
    require(math.prod(work.kernel) <= _LARGEST_DIRECT_KERNEL, "a smaller kernel")
    require(work.mode != "symmetric", "another mode")
    require(work.mode in ("zeros", "replicate") or np.less(work.pads, work.x[2:]).all(), "room")
    channels_last, pads_itself = work.layout == "NHWC", work.mode == "zeros"
    constants = {"weight": _on_four_axes(work, weight)}
    if bias is not None:
        constants["bias"] = bias
    require(pads_itself or not transposes, "zero padding")
    head = f"ConvTranspose <output_padding={list(work.unread)}, " if transposes else "Conv <"
    convolve = (
        f"{head}strides={list(work.strides)}, dilations={list(work.dilations)}, "
        f"group={work.full_groups}, pads={[pad * pads_itself for pad in work.pads] * 2}> "
        f"(@, {', '.join(constants)})"
    )
    if not pads_itself:
        constants["widths"] = np.tile([0, 0, *work.pads], 2)
    operator = "Sigmoid" if work.activation == "silu" else (work.activation or "").title()
    steps = [  # @ is the step before, and # the one before that
        work.dtype != "float32" and "Cast <to=1> (@)",
        channels_last and "Transpose <perm=[0, 3, 1, 2]> (@)",
        not pads_itself and f'Pad <mode="{NUMPY_MODES[work.mode]}"> (@, widths)',
        convolve,
        operator and f"{operator.replace('_', '')} (@)",
        work.activation == "silu" and "Mul (@, #)",
        channels_last and "Transpose <perm=[0, 2, 3, 1]> (@)",
    ]
    lines = [
        f"v{n + 1} = {step}".replace("@", f"v{n}").replace("#", f"v{n - 1}")
        for n, step in enumerate(filter(None, steps))
    ]
    shapes = (work.out, work.x) if transposes else (work.x, work.out)
    x, y = (list(work.from_nchw(np.broadcast_to(0, shape)).shape) for shape in shapes)
    model = parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 20]> conv ({work.dtype.replace("float32", "float")}'
        f"{x} v0) => (float{y} v{len(lines)}) {{ {' '.join(lines)} }}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    return model.SerializeToString()


def _onnxruntime(
    work: Workload, weight: Array, bias: Array | None, transposes: bool = False
) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = fastequi.get_num_threads()
    infer = onnxruntime.InferenceSession(_onnx_model(work, weight, bias, transposes), options).run
    return lambda x: infer(None, {"v0": x})[0]


def _openvino(work: Workload, weight: Array, bias: Array | None, transposes: bool = False) -> Run:
    import openvino

    require(work.mode != "circular", "another mode")
    core, threads = openvino.Core(), fastequi.get_num_threads()
    compiled = core.compile_model(
        core.read_model(_onnx_model(work, weight, bias, transposes)),
        "CPU",
        {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"},  # not bfloat16
    )
    infer = compiled.create_infer_request().infer
    return lambda x: infer(x, share_inputs=True, share_outputs=True)[0]


def _require_plain_filter(work: Workload) -> None:
    require(work.strides == work.dilations == (1, 1), "no stride or dilation")
    require(work.out_dtype in (np.float32, np.float64), "float32 or float64")
    require(not work.activation, "no activation")


def _plane_by_plane(work: Workload, weight: Array, filter_into: Callable[..., object]) -> Run:
    """Depthwise convolution by a library that filters one plane."""
    require(work.full_groups == work.x[1] == work.out[1], "a depthwise weight")
    require(work.layout == "NCHW" or work.x[1] == 1, "channels first")
    planes = list(np.ndindex(work.x[:2]))
    kernels, shape, dtype = _on_four_axes(work, weight)[:, 0], work.out, work.out_dtype

    def run(x: Array) -> Array:
        x, y = work.to_nchw(x), np.empty(shape, dtype)
        for plane in planes:
            filter_into(x[plane], kernels[plane[1]], plane[1], y[plane])
        return work.from_nchw(y)

    return run


def _opencv(work: Workload, weight: Array, bias: Array | None) -> Run:
    import cv2

    _require_plain_filter(work)
    require(work.out[2:] == work.x[2:], "an output of the input's size")
    require(work.dtype in ("uint8", "uint16", "int16", "float32", "float64"), "another type")
    depth = cv2.CV_32F if work.out_dtype == np.float32 else cv2.CV_64F
    borders = {"zeros": "CONSTANT", "reflect": "REFLECT_101", "symmetric": "REFLECT"}
    wraps, (rows, columns), (height, width) = work.mode == "circular", work.pads, work.x[2:]
    border = getattr(cv2, f"BORDER_{borders.get(work.mode, 'REPLICATE')}")

    def filtered(image: Array, kernel: Array, channel: int, y: Array | None = None) -> Array:
        delta = 0 if bias is None else float(bias[channel])
        if not wraps:
            return cv2.filter2D(image, depth, kernel, y, delta=delta, borderType=border)
        # filter2D refuses BORDER_WRAP.
        image = cv2.copyMakeBorder(image, rows, rows, columns, columns, cv2.BORDER_WRAP)
        image = cv2.filter2D(image, depth, kernel, delta=delta, borderType=cv2.BORDER_CONSTANT)
        inside = image[rows : rows + height, columns : columns + width]
        if y is not None:
            y[...] = inside
        return inside

    if work.x[:2] == work.out[:2] == (1, 1):
        kernel, size = weight.reshape(work.kernel), work.x[2:]
        return lambda x: work.from_nchw(filtered(x.reshape(size), kernel, 0)[None, None])
    if work.layout == "NHWC" and weight.ndim == 2 and bias is None and work.x[0] == 1:
        require(work.x[1] <= 128, "fewer channels")
        return lambda x: filtered(x[0], weight, 0)[None]
    return _plane_by_plane(work, weight, filtered)


def _ndimage(work: Workload, weight: Array, bias: Array | None) -> Run:
    from scipy import ndimage

    _require_plain_filter(work)
    require(work.out[2:] == work.x[2:] and bias is None, "the input's size, and no bias")
    require(work.flops < 5e8, "less work")
    mode = {"reflect": "mirror", "symmetric": "reflect", "replicate": "nearest"}.get(
        work.mode, NUMPY_MODES[work.mode]
    )
    return _plane_by_plane(
        work, weight, lambda image, kernel, _, y: ndimage.correlate(image, kernel, y, mode)
    )


def _fft(work: Workload, weight: Array, bias: Array | None) -> Run:
    """A whole-image FFT on scipy.fft, with the weight's spectrum made ahead."""
    from scipy import fft

    _require_plain_filter(work)
    require(min(work.kernel) >= 9, "a larger kernel")
    is_periodic = work.mode == "circular" and work.out[2:] == work.x[2:]
    is_periodic &= bool(np.less_equal(work.kernel, work.x[2:]).all())
    padded_size = np.add(work.out[2:], work.kernel) - 1
    size = work.x[2:] if is_periodic else [fft.next_fast_len(n, real=True) for n in padded_size]
    require(math.prod(work.full_weight[:2]) * math.prod(size) < 2**26, "a smaller spectrum")
    workers, groups = fastequi.get_num_threads(), work.full_groups
    spectrum = fft.rfft2(_on_four_axes(work, weight), size, workers=workers)
    if is_periodic:  # centre the kernel on the origin
        spectrum *= np.exp(2j * np.pi * work.pads[0] * fft.fftfreq(size[0]))[:, None]
        spectrum *= np.exp(2j * np.pi * work.pads[1] * fft.rfftfreq(size[1]))
    spectrum = spectrum.conj().reshape(groups, -1, *spectrum.shape[1:])

    def run(x: Array) -> Array:
        x = work.to_nchw(x).astype(work.out_dtype, copy=False)
        waves = fft.rfft2(x if is_periodic else work.padded(x), size, workers=workers)
        waves = waves.reshape(len(x), groups, 1, -1, *waves.shape[2:]) * spectrum
        waves = waves.sum(3) if work.full_weight[1] > 1 else waves
        y = fft.irfft2(waves.reshape(*work.out[:2], *waves.shape[-2:]), size, workers=workers)
        y = y[..., : work.out[2], : work.out[3]]
        return work.from_nchw(y if bias is None else y + bias[:, None, None])

    return run


def _fft_per_call(work: Workload, weight: Array, bias: Array | None) -> Run:
    _fft(work, weight, bias)  # so that `Unsupported` is raised now
    return lambda x: _fft(work, weight, bias)(x)


OURS: dict[str, Engine] = {
    "conv2d": _function,
    "layer": _layer,
    "inexact": functools.partial(_layer, exact=False),
}
PEERS: dict[str, Engine] = {
    "torch": _torch,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "opencv": _opencv,
    "ndimage": _ndimage,
    "fft": _fft,
    "fft_per_call": _fft_per_call,
}
ENGINES = OURS | PEERS | {"reference": _reference}
# `conv2d` prepares nothing ahead, so its rivals are the peers that also take weights in each call.
RIVALS = dict.fromkeys(OURS, tuple(PEERS)) | {
    "conv2d": ("torch", "opencv", "ndimage", "fft_per_call")
}
TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-11}  # by the bytes in a real number


def checked_call(engine: str, work: Workload) -> Callable[[], Array]:
    """The call to time, once it has given the right result."""
    x, weight, bias = work.arrays()
    run = ENGINES[engine](work, weight, bias)
    error = work.error(run(x), x, weight, bias)
    if not error <= TOLERANCES[np.finfo(work.out_dtype).dtype.itemsize]:
        raise AssertionError(f"{engine} is wrong on {work}: its error is {error:.1e} of the RMS")
    return functools.partial(run, x)
