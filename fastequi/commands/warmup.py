"""Fill the disk cache, by convolving a small input with each kind of weight."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import conv2d
from ..kernels.activations import ACTIVATIONS
from ..kernels.cpu import compiler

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
    "activations": [((3, 3), {"activation": name}) for name in ACTIVATIONS],
}


def run(dtypes: Sequence[str]) -> None:
    folder = compiler.cache_folder()
    if folder is None:
        raise SystemExit("No folder is writable, so nothing would be kept. Set NUMBA_CACHE_DIR.")
    steps = list(itertools.product(dtypes, _KINDS))
    for number, (dtype, kind) in enumerate(steps, 1):
        print(f"[{number:2}/{len(steps)}] {dtype} {kind}".ljust(36), end="", flush=True)
        start = time.perf_counter()
        for weight_shape, options in _KINDS[kind]:
            _convolve(np.dtype(dtype), weight_shape, options)
        print(f"{time.perf_counter() - start:5.1f} s")
    print(f"The machine code is in {folder}")


def _convolve(dtype: np.dtype[Any], weight_shape: tuple[int, ...], options: dict[str, Any]) -> None:
    if dtype.kind == "c" and "activation" in options:
        return
    channels = weight_shape[1] * options.get("groups", 1) if len(weight_shape) == 4 else _CHANNELS
    inputs = {"NCHW": (channels, 32, 32), "NHWC": (32, 32, channels)}
    for layout, exact, result in itertools.product(inputs, (True, False), (None, dtype)):
        x, weight = np.ones(inputs[layout], dtype), np.ones(weight_shape, np.float32)
        conv2d(x, weight, layout=layout, exact=exact, dtype=result, **options)
