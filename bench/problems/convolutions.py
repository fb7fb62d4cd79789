"""Seeded random convolutions, drawn from the kinds that people run."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

from .workloads import Workload

_MOST_FLOPS, _MOST_BYTES = 3e9, 1.5e8
_PRIMES = 5, 7, 11, 13, 17, 29, 37, 61, 97, 127, 251, 509, 1021, 2039, 4093
MODES = "circular", "reflect", "replicate", "symmetric"


class Draw(random.Random):
    def one(self, *choices: Any) -> Any:
        return self.choice(choices)

    def between(self, low: int, high: int) -> int:
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def channels(self, low: int, high: int) -> int:
        """Half the time a multiple of 16 or a power of two, as in networks."""
        count = self.between(low, high)
        return self.one(count, count, 2 ** round(math.log2(count)), min(high, count + -count % 16))

    def side(self, low: int, high: int) -> int:
        side = self.between(low, high)
        return self.one(side, side, min(_PRIMES, key=lambda p: abs(p - side)), side + -side % 8)

    def size(self, low: int, high: int) -> tuple[int, int]:
        side, thin = self.side(low, high), self.between(4, 12)
        square, oblong = (side, side), (side, self.side(max(low, side // 2), min(high, side * 2)))
        return self.one(*[square, oblong] * 4, (thin, side), (side, thin))  # type: ignore[no-any-return]

    def kernel(self, *sides: int) -> tuple[int, int]:
        side = self.choice(sides)
        return self.one(*[(side, side)] * 8, (1, side), (side, 1))  # type: ignore[no-any-return]


def _layer(draw: Draw, groups: int, inputs: int, outputs: int, *sides: int) -> dict[str, Any]:
    return {
        "x": (draw.one(1, 1, 1, 2, 3, 8, 32), groups * inputs, *draw.size(4, 256)),
        "weight": (groups * outputs, inputs, *draw.kernel(*sides)),
        "groups": groups,
        **draw.one({}, {}, {}, {}, {}, {"stride": 2}, {"stride": draw.one(2, 3, (1, 2))},
                   {"dilation": draw.one(2, 3, 6)}),
        "mode": draw.one("zeros", "zeros", draw.one(*MODES)),
        "layout": draw.one("NCHW", "NCHW", "NHWC"),
        "dtype": draw.one(*["float32"] * 15, "float64", "float64", "float16", "complex64"),
        "bias": draw.one(False, True),
        "activation": draw.one(None, None, None, "relu", draw.one("silu", "gelu", "tanh")),
    }  # fmt: skip


def _dense(draw: Draw) -> dict[str, Any]:
    return _layer(
        draw, 1, draw.channels(1, 1024), draw.channels(1, 1024), 1, 1, 2, 3, 3, 3, 4, 5, 7
    )


def _depthwise(draw: Draw) -> dict[str, Any]:
    return _layer(draw, draw.channels(3, 1024), 1, draw.one(1, 1, 1, 1, 2, 3), 3, 3, 3, 5, 7, 9, 31)


def _grouped(draw: Draw) -> dict[str, Any]:
    width = draw.channels(2, 64)
    return _layer(
        draw, draw.one(2, 3, 4, 8, 32), width, draw.one(width, draw.channels(1, 64)), 1, 3, 3, 5
    )


def _stem(draw: Draw) -> dict[str, Any]:
    fields = _layer(draw, 1, draw.one(1, 3, 3, 4), draw.channels(4, 256), 3, 4, 5, 7, 11, 16)
    fields["x"] = (*fields["x"][:2], *draw.size(28, 1024))
    stride = draw.one(1, 2, min(4, fields["weight"][2]), fields["weight"][2])
    return fields | {"stride": stride, "dtype": draw.one(fields["dtype"], "float32", "uint8")}


def _filter(draw: Draw) -> dict[str, Any]:
    side = draw.one(3, 3, 5, draw.between(1, 63), draw.between(3, 63) | 1, draw.between(3, 63) | 1)
    return {
        "x": (draw.one(1, 1, 1, 1, 4), draw.one(1, 1, 1, 3, 3, 4), *draw.size(16, 4096)),
        "weight": draw.kernel(side),
        "stride": draw.one(*[1] * 7, 2),
        "mode": draw.one("zeros", *MODES),
        "layout": draw.one("NCHW", "NHWC"),
        "dtype": draw.one(*["float32"] * 5, "uint8", "uint8", "float64", "float64", "complex64"),
    }


_FAMILIES: list[Callable[[Draw], dict[str, Any]]] = [
    *[_dense] * 3, *[_filter] * 3, *[_depthwise] * 2, _grouped, _stem,
]  # fmt: skip


def is_affordable(work: Workload) -> bool:
    # Peers do a large filter by FFT, so its direct count says little about the time.
    saving = max(1, math.prod(work.kernel) / 100) if len(work.weight) == 2 else 1
    return work.flops / saving <= _MOST_FLOPS and work.traffic <= _MOST_BYTES


def problems(seed: int) -> Iterator[Workload]:
    draw = Draw(seed)
    for number, family in enumerate(itertools.cycle(_FAMILIES)):
        while True:
            name, view = f"{family.__name__[1:]}{number}", draw.one(*[None] * 14, "crop", "other")
            work = Workload(name, **family(draw), view=view)
            is_valid = not (work.activation and work.dtype == "complex64") and work.x[1] <= 1024
            if is_valid and is_affordable(work):
                yield work
                break
