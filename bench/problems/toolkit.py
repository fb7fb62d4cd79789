"""Seeded random calls of the equivariance toolkit."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastequi.problem.arrays import Array

from .convolutions import MODES, Draw
from .workloads import Pair, Workload

_MOST_VALUES, _MOST_TAPS = 1e7, 1e8
_REAL_TYPES = *["float32"] * 12, "uint8", "uint8", "float64", "float64", "float16", "int32"


@dataclass(frozen=True)
class Call(Workload):
    """`weight` is a pool's window, or one pixel's filter. With "zeros", a maximum names no mode."""

    shift: Pair = (0, 0)
    chunks: int = 0  # of a Dask array, along the images or the rows; 0 if none is timed

    @property
    def function(self) -> str:
        return self.name.split("#")[0]

    def image(self) -> Array:
        """x in the call's layout. A view's columns must differ, or polyphase grids would tie."""
        x = self.arrays()[0]
        if self.view:
            x[...] = replace(self, view=None).arrays()[0]
        return x

    def local_weight(self) -> Array:
        weight = np.random.default_rng(1).random((*self.out[2:], *self.weight), np.float32)
        return (weight - 0.5).astype(self.out_dtype)

    def phases(self) -> Array:
        return np.random.default_rng(2).integers(self.strides, size=(self.x[0], 2))


def _images(draw: Draw, *more_types: str) -> dict[str, Any]:
    features = draw.one(1, 1, 1, 2, 3, 8, 32), draw.channels(1, 2048), *draw.size(4, 256)
    photos = draw.one(1, 1, 1, 4), draw.one(1, 1, 3, 3, 4), *draw.size(16, 4096)
    return {
        "x": draw.one(features, features, photos),
        "weight": (1, 1),
        "layout": draw.one("NCHW", "NHWC"),
        "dtype": draw.one(*_REAL_TYPES, *more_types),
        "view": draw.one(*[None] * 14, "crop", "other"),
        "chunks": draw.one(0, 0, 0, draw.one(2, 4, 8)),
    }


def _pool(draw: Draw, *more_types: str) -> dict[str, Any]:
    window = draw.kernel(2, 2, 2, 3, 3, 3, 4, 5, 7, draw.between(4, 63), draw.between(8, 63))
    same = tuple((side - 1) // 2 for side in window)
    return _images(draw, *more_types) | {
        "weight": window,
        **draw.one(*[{"stride": window, "padding": 0}] * 2, {"padding": same},
                   {"stride": draw.one(2, 2, 3), "padding": draw.one(0, same, same)}),
        "mode": draw.one(*["zeros"] * 3, draw.one(*MODES)),
    }  # fmt: skip


def _blur(draw: Draw) -> dict[str, Any]:
    side, mode = draw.one(3, 3, 5, 5, 7), draw.one("reflect", "reflect", "zeros", *MODES)
    return _images(draw) | {"weight": (side, side), "stride": draw.one(2, 2, 2, 1, 3), "mode": mode}


def _translation(draw: Draw) -> dict[str, Any]:
    fields = _images(draw, "complex64")
    shift = tuple(draw.one(-1, 1) * draw.between(1, side - 1) for side in fields["x"][2:])
    return fields | {"shift": shift, "mode": draw.one("circular", "circular", "zeros", *MODES)}


def _polyphase(draw: Draw, upward: bool) -> dict[str, Any]:
    fields, stride = _images(draw, "complex64"), draw.one(2, 2, 2, 2, 3, 4)
    size = (-(-side // stride) * (1 if upward else stride) for side in fields["x"][2:])
    return fields | {"x": (*fields["x"][:2], *size), "stride": stride}


def _local(draw: Draw) -> dict[str, Any]:
    inputs = draw.channels(1, 64)
    return _images(draw) | {
        "x": (draw.one(1, 1, 2, 3, 8, 32, 64), inputs, *draw.size(4, 64)),
        "weight": (draw.channels(1, 64), inputs, *draw.kernel(1, 2, 3, 3, 3, 5, 7, 9)),
        "stride": draw.one(1, 1, 1, 2),
        "padding": draw.one(0, None),
        "mode": draw.one("zeros", "zeros", draw.one(*MODES)),
        "dtype": draw.one(*["float32"] * 7, "float64"),
    }


_FAMILIES: list[tuple[str, Any]] = [
    *[("max_pool2d", _pool), ("avg_pool2d", lambda draw: _pool(draw, "complex64"))] * 2,
    ("blur_pool2d", _blur),
    ("global_avg_pool2d", lambda draw: _images(draw, "complex64", "complex128")),
    ("global_max_pool2d", _images),
    ("translate", _translation),
    ("polyphase_downsample2d", lambda draw: _polyphase(draw, False)),
    ("polyphase_upsample2d", lambda draw: _polyphase(draw, True)),
    ("locally_connected2d", _local),
]


def _is_usable(call: Call) -> bool:
    weights = math.prod(call.out[2:]) * math.prod(call.weight) * (len(call.weight) == 4)
    taps = math.prod(call.out) * sum(call.kernel) + weights * call.x[0]
    fits = np.less_equal(call.kernel, call.x[2:]).all()
    return bool(fits and max(math.prod(call.x), weights) <= _MOST_VALUES and taps <= _MOST_TAPS)


def problems(seed: int) -> Iterator[Call]:
    draw = Draw(seed)
    for number, (function, family) in enumerate(itertools.cycle(_FAMILIES)):
        while not _is_usable(call := Call(f"{function}#{number}", **family(draw))):
            continue
        yield call
