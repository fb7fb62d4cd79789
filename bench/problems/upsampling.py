"""Seeded random transposed convolutions of the kinds that decoders use.

A `Workload` describes the convolution that is transposed, so its `x` is the upsampled map.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from .convolutions import Draw, is_affordable
from .workloads import Workload


def _upsampling(
    draw: Draw, inputs: int, outputs: int, kernel: int, stride: int, groups: int = 1
) -> dict[str, Any]:
    rows, columns = draw.size(4, 256)
    return {
        "x": (draw.one(1, 1, 1, 2, 8, 32), outputs, rows * stride, columns * stride),
        "weight": (inputs, outputs // groups, kernel, kernel),
        "stride": stride,
        "groups": groups,
        "padding": math.ceil((kernel - stride) / 2),
        "layout": draw.one("NCHW", "NCHW", "NHWC"),
    }


def _decoder(draw: Draw) -> dict[str, Any]:
    """As in U-Nets, autoencoders and GANs, whose last layer makes an image."""
    inputs = draw.channels(8, 1024)
    outputs = draw.one(inputs // 2, inputs // 2, inputs, draw.one(1, 3))
    return _upsampling(draw, inputs, outputs, draw.one(2, 3, 4), 2)


def _patches(draw: Draw) -> dict[str, Any]:
    """From a transformer's tokens back to pixels."""
    side = draw.one(2, 4, 8, 14, 16, 32)
    return _upsampling(draw, draw.channels(32, 1024), draw.one(1, 3, 3, 4, 16, 69), side, side)


def _interpolation(draw: Draw) -> dict[str, Any]:
    """Learned upsampling of class scores or features, dense or channel by channel."""
    channels, stride = draw.channels(2, 128), draw.one(2, 2, 3, 4, 8)
    kernel = 2 * stride - stride % 2
    return _upsampling(draw, channels, channels, kernel, stride, draw.one(1, channels))


FAMILIES = {"decoder": _decoder, "patches": _patches, "interpolation": _interpolation}


def problems(seed: int) -> Iterator[Workload]:
    draw = Draw(seed)
    families = "decoder", "patches", "decoder", "interpolation", "decoder"
    for number, family in enumerate(itertools.cycle(families)):
        drawn = (Workload(f"{family}{number}", **FAMILIES[family](draw)) for _ in itertools.count())
        yield next(filter(is_affordable, drawn))
