"""Fill the disk cache, by making each common kind of call on a small input."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import fastequi as fe

from ..api.pooling import binomial_kernel
from ..kernels.ir import storage
from ..kernels.rules.activations import ACTIVATIONS
from ..problem.arrays import Array
from ..problem.dtypes import DType

DTYPES = ("float32", "float64", "uint8", "uint16", "int16", "float16", "complex64", "complex128")
_CHANNELS = 3

# Weight shapes and options. Machine code depends on a filter's height and on the number of output
# channels, but not on the image's size or the padding mode.
_KINDS: dict[str, list[tuple[tuple[int, ...], dict[str, Any]]]] = {
    "small filters": [((size, size), {}) for size in range(1, 8)],
    "wide filters": [((size, size), {}) for size in range(8, 16)],
    "large filters": [((size, size), {}) for size in range(24, 32)],
    "layers": [((n, _CHANNELS, 3, 3), {}) for n in (*range(1, 9), 16, 24, 32, 48, 64)],
    "strided layers": [(shape, {"stride": 2}) for shape in ((3, 3), (64, _CHANNELS, 7, 7))],
    "wide layers": [((64, 64, size, size), {}) for size in (1, 3, 5)],
    "depthwise layers": [
        ((64, 1, size, size), {"groups": 64, "stride": stride})
        for size in (3, 5, 7)
        for stride in (1, 2)
    ],
    "narrow depthwise layers": [((n, 1, 3, 3), {"groups": n}) for n in (16, 32, 48)],
    "large depthwise layers": [((16, 1, 31, 31), {"groups": 16})],
    "activations": [((3, 3), {"activation": name}) for name in ACTIVATIONS],
}
_TRAINED = "small filters", "layers", "strided layers", "wide layers", "depthwise layers"


def _inputs(dtype: DType, channels: int) -> Iterator[tuple[Array, str]]:
    yield np.ones((2, channels, 32, 32), dtype), "NCHW"
    yield np.ones((2, 32, 32, channels), dtype), "NHWC"


def _unstructured(shape: tuple[int, ...]) -> Array:
    return np.random.default_rng(0).random(shape, np.float32)


def _calls(kind: str, dtype: DType) -> Iterator[tuple[Array, Array, dict[str, Any]]]:
    """x, the weight and the options."""
    for shape, options in _KINDS[kind]:
        channels = shape[1] * options.get("groups", 1) if len(shape) == 4 else _CHANNELS
        for x, layout in _inputs(dtype, channels):
            if not (dtype.kind == "c" and "activation" in options):
                yield x, _unstructured(shape), options | {"layout": layout}


def _convolve(kind: str, dtype: DType) -> None:
    for x, weight, options in _calls(kind, dtype):
        for exact, result in itertools.product((True, False), (None, dtype)):
            fe.conv2d(x, weight, exact=exact, dtype=result, **options)


def _filter(dtype: DType) -> None:
    """With kernels that have a structure. Their machine code depends on types, not on sizes."""
    sobel, box = np.outer([1, 2, 1], [-1, 0, 1]), np.full((9, 9), 1 / 81)
    kernels = sobel, binomial_kernel((3, 3)), binomial_kernel((5, 5)), box, box * np.hanning(9)
    for (x, layout), kernel in itertools.product(_inputs(dtype, _CHANNELS), kernels):
        for result, stride in itertools.product((None, dtype), (1, 2)):
            fe.conv2d(x, kernel, stride=stride, layout=layout, dtype=result)
        for activation, dilation in itertools.product((None, *ACTIVATIONS), (1, 2)):
            if dtype.kind != "c" or activation is None:
                fe.conv2d(x, kernel, dilation=dilation, layout=layout, activation=activation)


def _differentiate(kind: str, dtype: DType) -> None:
    for x, weight, options in _calls(kind, dtype):
        for mode in ("zeros", "reflect"):  # a mirrored border is folded back
            options |= {"padding": "same", "padding_mode": mode}
            y = fe.conv2d(x, weight, **options)
            fe.conv_transpose2d(y, weight, **options)
            fe.conv2d_weight_grad(x, weight.shape, y, **options)


def _pool(dtype: DType) -> None:
    pools = [(fe.avg_pool2d, fe.global_avg_pool2d), (fe.max_pool2d, fe.global_max_pool2d)]
    for x, layout in itertools.chain(_inputs(dtype, _CHANNELS), _inputs(dtype, 64)):
        for local, whole in pools[: 1 if dtype.kind == "c" else 2]:
            whole(x, layout=layout)
            for size, stride in itertools.product((2, 3), (1, 2)):
                local(x, size, stride, layout=layout)
            local(x, 9, 1, layout=layout)
        fe.blur_pool2d(x, layout=layout)


def _move(dtype: DType) -> None:
    for x, layout in itertools.chain(_inputs(dtype, _CHANNELS), _inputs(dtype, 64)):
        fe.translate(x, (1, 1), layout=layout)
        fe.polyphase_upsample2d(*fe.polyphase_downsample2d(x, layout=layout), layout=layout)


PARTS: dict[str, dict[str, Callable[[DType], None]]] = {
    "conv2d": {kind: functools.partial(_convolve, kind) for kind in _KINDS}
    | {"structured filters": _filter},
    "gradients": {f"gradients of {k}": functools.partial(_differentiate, k) for k in _TRAINED},
    "toolkit": {"pools": _pool, "shifts and sampling": _move},
}


def run(dtypes: Sequence[str], parts: Sequence[str]) -> None:
    folder = storage.cache_folder()
    if folder is None:
        raise SystemExit("No folder is writable, so nothing would be kept. Set NUMBA_CACHE_DIR.")
    steps = [
        (dtype, name, step)
        for dtype, part in itertools.product(map(np.dtype, dtypes), parts)
        for name, step in PARTS[part].items()
        if part != "gradients" or dtype.kind in "fc"
    ]
    for number, (dtype, name, step) in enumerate(steps, 1):
        print(f"[{number:2}/{len(steps)}] {dtype} {name}".ljust(50), end="", flush=True)
        start = time.perf_counter()
        step(dtype)
        print(f"{time.perf_counter() - start:5.1f} s")
    print(f"The machine code is in {folder}")
