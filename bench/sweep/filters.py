"""Structured and large filters, each beside OpenCV's and SciPy's own function for it."""

import functools
import operator
import os
from collections.abc import Callable
from typing import Any

import numpy as np

import fastequi

from ..harness import figures
from ..peers.engines import require
from ..problems.filters import Filter, problems, sigma
from . import Suite

_PEERS = "opencv", "fft"


def _opencv(work: Filter) -> Callable[[], Any]:
    import cv2

    x, size = work.image(), (work.side, work.side)
    depth = {"int16": cv2.CV_16S, "float32": cv2.CV_32F}.get(work.result_type, -1)
    calls: dict[str, Callable[[], Any]] = {
        "gaussian": lambda: cv2.GaussianBlur(x, size, sigma(work.side)),
        "box": lambda: cv2.blur(x, size),
        "sobel": lambda: cv2.Sobel(x, depth, 1, 0, ksize=work.side),
        "laplacian": lambda: cv2.Laplacian(x, depth),
        "pyramid": lambda: cv2.pyrDown(x),
    }
    return calls.get(work.family) or functools.partial(cv2.filter2D, x, -1, work.kernel())


def _fft(work: Filter) -> Callable[[], Any]:
    """With the kernel's spectrum made ahead, as a layer's is."""
    from scipy import fft

    require(work.side > 15 and work.dtype[0] == "f", "a large kernel and floats")
    x, pad, workers = work.image(), work.side // 2, os.cpu_count()
    x, (rows, columns) = x if x.ndim == 2 else x.transpose(2, 0, 1), work.shape[:2]
    size = [fft.next_fast_len(n + 2 * pad, True) for n in (rows, columns)]
    spectrum = fft.rfft2(work.kernel().astype(work.dtype), size).conj()
    widths = [(0, 0), (pad, pad), (pad, pad)][-x.ndim :]

    def run() -> Any:
        product = fft.rfft2(np.pad(x, widths, "reflect"), size, workers=workers) * spectrum
        y = fft.irfft2(product, size, workers=workers)[..., :rows, :columns]
        return y if y.ndim == 2 else y.transpose(1, 2, 0)

    return run


def _call(engine: str, work: Filter) -> Callable[[], Any]:
    if engine in _PEERS:
        return _opencv(work) if engine == "opencv" else _fft(work)
    options = work.options | {"exact": engine != "inexact"}
    if engine == "conv2d":
        return functools.partial(fastequi.conv2d, work.image(), work.kernel(), **options)
    return functools.partial(fastequi.Conv2d(work.kernel(), **options), work.image())


SUITE = Suite(
    problems,
    _call,
    dict.fromkeys(("layer", "conv2d", "inexact"), _PEERS),
    tolerance=lambda work: 3e-2 if work.dtype[0] == "u" else 1e-3,  # OpenCV rounds its kernels
    page="docs/filters.md",
    count=220,
    titles=figures.TITLES,
    listed=["layer"],
    family=operator.attrgetter("family"),
)
