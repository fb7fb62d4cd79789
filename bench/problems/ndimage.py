"""Seeded random calls of `ndimage`'s functions, on small and large arrays of one to four axes."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastequi import ndimage
from fastequi.problem.arrays import Array

from .convolutions import Draw

_MOST_TAPS = 400  # of weights that are not separable; SciPy would take seconds
_SIGNED = {"uint8": "int16", "uint16": "float32"}


@dataclass(frozen=True)
class Call:
    name: str
    function: str
    shape: tuple[int, ...]
    dtype: str
    radius: int  # of the kernel
    mode: str = "reflect"
    axis: int | None = None
    axes: tuple[int, ...] | None = None

    def input(self) -> Array:
        x = np.random.default_rng(0).random(self.shape)
        return (x * (np.iinfo(self.dtype).max if self.dtype[0] == "u" else 1)).astype(self.dtype)

    def arguments(self) -> dict[str, Any]:
        given = {"mode": self.mode, "axis": self.axis, "axes": self.axes}
        taps = 2 * self.radius + 1
        if "gaussian" in self.function:
            given["sigma"] = self.radius / 4
        elif "uniform" in self.function:
            given["size"] = taps
        elif self.function.startswith("co"):
            rank = 1 if self.axis is not None else len(self.axes or self.shape)
            weights = np.random.default_rng(1).random((taps,) * rank)
            given["weights"] = weights / weights.sum()
        if self.function in ("sobel", "prewitt", "laplace"):
            given["output"] = _SIGNED.get(self.dtype)
        elif self.function in ("gaussian_laplace", "gaussian_gradient_magnitude"):
            given["output"] = np.float32 if self.dtype[0] == "u" else None
        return {name: value for name, value in given.items() if value is not None}


def _shape(draw: Draw, rank: int, cells: int) -> tuple[int, ...]:
    """Images, stacks of them, and images with their colours last."""
    if rank < 3:
        side = round(cells ** (1 / rank))
        return (side,) * rank
    if rank == 3 and draw.random() < 0.3:
        return (*_shape(draw, 2, cells // 3), 3)
    depth = draw.between(3, max(3, round(cells ** (1 / rank))))
    return depth, *_shape(draw, rank - 1, cells // depth)


def problems(seed: int) -> Iterator[Call]:
    draw = Draw(seed)
    for number, function in enumerate(itertools.cycle(ndimage.__all__)):
        rank = draw.one(1, 2, 2, 2, 3, 3, 4)
        shape = _shape(draw, rank, draw.one(draw.between(256, 30_000), 1 << 20, 1 << 20, 1 << 22))
        space = tuple(axis for axis in range(rank) if axis < 2 or shape[axis:] != (3,))
        radius = draw.one(1, 2, draw.between(2, 8), draw.between(4, 40))
        axis, axes = None, draw.one(space, space, space[-2:])
        if function.endswith("1d") or function in ("sobel", "prewitt"):
            axis, axes = draw.choice(space), ()
        elif function in ("convolve", "correlate"):
            axes = axes[-3:]
            radius = min(radius, math.floor(_MOST_TAPS ** (1 / len(axes)) - 1) // 2)
        yield Call(
            name=f"{function}{number}",
            function=function,
            shape=shape,
            dtype=draw.one("uint8", "uint16", "float32", "float32", "float64", "float64"),
            radius=1 if function in ("sobel", "prewitt", "laplace") else radius,
            mode=draw.one(*["reflect"] * 4, "constant", "nearest", "mirror", "wrap"),
            axis=axis,
            axes=axes if 0 < len(axes) < rank else None,
        )
