"""Signals, volumes and images with missing cells, beside PyTorch, OpenCV and SciPy."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import fastequi

from ..harness import figures
from ..peers.engines import require
from ..problems.convolutions import Draw
from ..problems.filters import bell
from . import Suite

_MOST_PRODUCTS, _MOST_VALUES = 2e9, 1.2e7


@dataclass(frozen=True)
class Work:
    """Its padding is zeros, and keeps the size."""

    name: str
    family: str
    x: tuple[int, ...]  # with a batch and channels, first
    weight: tuple[int, ...]
    dtype: str = "float32"
    stride: int = 1
    channels_last: bool = False

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def groups(self) -> int:
        return self.x[1] // self.weight[1]

    def arrays(self) -> tuple[Any, Any]:
        rng = np.random.default_rng(0)
        x, weight = (rng.standard_normal(s).astype(self.dtype) for s in (self.x, self.weight))
        if self.family == "missing":
            x[rng.random(self.x) < 0.05] = np.nan
            weight[:] = np.outer(*map(bell, self.weight[2:]))
        return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if self.channels_last else x, weight


def _layer(draw: Draw, rank: int, is_depthwise: bool) -> dict[str, Any]:
    channels, outputs = (draw.channels(2, 512 if rank == 1 else 128) for _ in range(2))
    size = [draw.side(32, 30_000)] if rank == 1 else [draw.side(4, 64), *[draw.side(6, 96)] * 2]
    kernel = (
        [draw.one(3, 3, 5, 7, 15, 31)]
        if rank == 1
        else draw.one(*[[3] * 3] * 4, [1, 3, 3], [5] * 3)
    )
    return {
        "x": (draw.one(1, 1, 2, 8), channels, *size),
        "weight": (channels, 1, *kernel) if is_depthwise else (outputs, channels, *kernel),
        "stride": draw.one(1, 1, 1, 2),
        "channels_last": draw.one(False, False, True),
    }


def _filter(draw: Draw, size: list[int], taps: int) -> dict[str, Any]:
    dtype = draw.one("float32", "float64")
    return {"x": (1, 1, *size), "weight": (1, 1, *[taps | 1] * len(size)), "dtype": dtype}


_FAMILIES: dict[str, Callable[[Draw], dict[str, Any]]] = {
    "1-D dense": lambda draw: _layer(draw, 1, False),
    "1-D depthwise": lambda draw: _layer(draw, 1, True),
    "1-D filter": lambda draw: _filter(draw, [draw.side(4000, 4_000_000)], draw.between(3, 3000)),
    "3-D dense": lambda draw: _layer(draw, 3, False),
    "3-D depthwise": lambda draw: _layer(draw, 3, True),
    "3-D filter": lambda draw: _filter(
        draw, [draw.side(16, 160) for _ in range(3)], draw.between(2, 11)
    ),
    "missing": lambda draw: _filter(draw, [*draw.size(48, 2500)], draw.between(3, 45)),
}


def problems(seed: int) -> Iterator[Work]:
    draw = Draw(seed)
    for number, (family, fields) in enumerate(itertools.cycle(_FAMILIES.items())):
        while True:
            work = Work(str(number), family, **fields(draw))
            taps = math.prod(work.weight) / work.x[1]
            products = math.prod(work.x) * (min(taps, 300) if work.x[1] == 1 else taps)
            if products < _MOST_PRODUCTS and math.prod(work.x) < _MOST_VALUES:
                yield work
                break


def _torch(work: Work, x: Any, weight: Any) -> Callable[[], Any]:
    import torch

    require(work.family != "missing" and (work.x[1] > 1 or weight.size < 130), "a layer")
    require(work.x[1] > 1 or x.size * weight.size < 3e8, "room to unfold")
    convolve, padding = getattr(torch, f"conv{work.rank}d"), [k // 2 for k in weight.shape[2:]]
    return functools.partial(
        convolve, *map(torch.from_numpy, (x, weight)), None, work.stride, padding, 1, work.groups
    )


def _scipy(work: Work, x: Any, weight: Any) -> Callable[[], Any]:
    from scipy import ndimage, signal

    require("filter" in work.family, "one kernel")
    plain, kernel = x[0, 0], weight[0, 0]
    if kernel.size < 30:
        return lambda: ndimage.correlate(plain, kernel, mode="constant")[None, None]
    return lambda: signal.oaconvolve(plain, np.flip(kernel), "same")[None, None]


def _opencv(work: Work, x: Any, weight: Any) -> Callable[[], Any]:
    import cv2

    require(
        work.family == "missing" or (work.family == "1-D filter" and weight.size < 200), "a row"
    )
    image, zeros = np.atleast_2d(x[0, 0]), {"borderType": cv2.BORDER_CONSTANT}
    if work.rank == 1:
        return lambda: cv2.filter2D(image, -1, weight[0], **zeros)[None]  # type: ignore[call-overload]
    taps = bell(weight.shape[-1])
    blur = functools.partial(cv2.sepFilter2D, ddepth=-1, kernelX=taps, kernelY=taps, **zeros)

    def run() -> Any:
        is_missing = np.isnan(image)
        return (blur(np.where(is_missing, 0, image)) / (1 - blur(is_missing.astype(x.dtype))))[
            None, None
        ]

    return run


_PEERS = {"torch": _torch, "scipy": _scipy, "opencv": _opencv}


def _call(engine: str, work: Work) -> Callable[[], Any]:
    x, weight = work.arrays()
    if engine in _PEERS:
        return _PEERS[engine](work, x, weight)
    layer = getattr(fastequi, f"Conv{work.rank}d")(
        weight,
        stride=work.stride,
        padding="same",
        groups=work.groups,
        layout=("NLC", "", "NDHWC")[work.rank - 1] if work.channels_last else None,
        exact=engine == "layer",
        nan_policy="omit" if work.family == "missing" else "propagate",
    )
    if not work.channels_last:
        return functools.partial(layer, x)
    order, last = (0, -1, *range(1, work.rank + 1)), np.moveaxis(x, 1, -1)
    return lambda: layer(last).transpose(order)


SUITE = Suite(
    problems,
    _call,
    dict.fromkeys(("layer", "inexact"), tuple(_PEERS)),
    tolerance=lambda _: 1e-3,
    page="docs/signals-and-volumes.md",
    count=140,
    titles=figures.TITLES,
    listed=["layer"],
    family=operator.attrgetter("family"),
)
