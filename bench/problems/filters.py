"""Seeded random image filters, with the kernels and the data that people really use."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastequi.problem.arrays import Array

from .convolutions import Draw

_MOST_BYTES = 5e7


def bell(side: int) -> Array:
    """OpenCV's Gaussian, which is binomial up to five taps."""
    if side <= 5:
        return np.array([math.comb(side - 1, k) for k in range(side)]) / 2 ** (side - 1)
    values = np.exp(-0.5 * ((np.arange(side) - side // 2) / sigma(side)) ** 2)
    normalised: Array = values / values.sum()
    return normalised


def sigma(side: int) -> float:
    return 0 if side <= 5 else 0.15 * side + 0.35


@dataclass(frozen=True)
class Filter:
    name: str
    family: str
    shape: tuple[int, ...]  # rows, columns, and perhaps channels
    dtype: str
    side: int
    scene: str = "photo"

    @property
    def stride(self) -> int:
        return 2 if self.family == "pyramid" else 1

    @property
    def result_type(self) -> str:
        is_signed = self.family in ("sobel", "laplacian") and self.dtype[0] == "u"
        return {"uint8": "int16", "uint16": "float32"}[self.dtype] if is_signed else self.dtype

    @property
    def options(self) -> dict[str, Any]:
        return {
            "stride": self.stride,
            "padding_mode": "reflect",
            "layout": "NHWC",
            "dtype": self.result_type,
        }

    def image(self) -> Array:
        rng = np.random.default_rng(0)
        x = rng.random(self.shape)
        if self.scene == "sky":
            x = rng.standard_normal(self.shape) + (x < 1e-4) * 6e4 * rng.random(self.shape)
        elif self.scene == "offset":
            x += 1e4
        elif self.scene == "masked":
            x[: self.shape[0] // 2] = 0.5
        return (x * (np.iinfo(self.dtype).max if self.dtype[0] == "u" else 1)).astype(self.dtype)

    def kernel(self) -> Array:
        side = self.side
        u, v = np.mgrid[:side, :side] - side // 2
        match self.family:
            case "gaussian" | "pyramid":
                return np.outer(bell(side), bell(side))
            case "sobel":
                smooth = bell(side) * 2 ** (side - 1)
                return np.outer(smooth, np.convolve([-1, 0, 1], bell(side - 2) * 2 ** (side - 3)))
            case "laplacian":
                return np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
            case "box":
                kernel = np.ones((side, side))
            case "disc":
                kernel = (side / 2 - np.hypot(u, v)).clip(0, 1)
            case "motion":
                kernel = (abs(u - v / 2) <= 0.5) * 1.0
            case _:
                speckle = 1 + np.random.default_rng(1).random(u.shape) / 4
                kernel = speckle / (1 + (u * u + u * v / 2 + v * v) / side) ** 2.5
        normalised: Array = kernel / kernel.sum()
        return normalised


def problems(seed: int) -> Iterator[Filter]:
    draw = Draw(seed)
    sides = {
        "gaussian": lambda: draw.one(3, 5, draw.between(7, 101) | 1, draw.between(7, 31) | 1),
        "box": lambda: draw.between(3, 151) | 1,
        "sobel": lambda: draw.one(3, 3, 5),
        "laplacian": lambda: 3,
        "pyramid": lambda: 5,
        "disc": lambda: draw.between(5, 25) | 1,
        "motion": lambda: draw.between(5, 25) | 1,
        "psf": lambda: draw.between(17, 151) | 1,
    }
    for number, family in enumerate(itertools.cycle(["gaussian", "box", "psf", *sides])):
        while True:
            side, dtype = (
                sides[family](),
                draw.one("uint8", "uint8", "uint16", "float32", "float32", "float64"),
            )
            shape = draw.size(32, 4096) + draw.one((), (), (3,), (3,), (4,))
            scene = draw.one("photo", "sky", "offset", "masked")
            scene = scene if family == "psf" and dtype[0] == "f" else "photo"
            if min(shape[:2]) > side and math.prod(shape) * np.dtype(dtype).itemsize < _MOST_BYTES:
                yield Filter(f"{family}{number}", family, shape, dtype, side, scene)
                break
