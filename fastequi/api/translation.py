"""Shift images by whole pixels."""

from typing import Any

import numpy as np

from ..problem.options import ModeLike, Pair, PairLike, pair
from ..program import toolkit
from . import lazy
from .calls import operation

_translating = operation(toolkit.translation, lazy=lazy.windows)
_FARTHEST = 2**40


def translate(
    x: Any,
    shift: PairLike,
    padding_mode: ModeLike = "circular",
    *,
    fill: complex = 0,
    layout: str | None = None,
    device: str | None = None,
) -> Any:
    """`y[i, j] = x[i - shift[0], j - shift[1]]`, in the type of `x`.

    `padding_mode` and `fill` say what lies beyond the edges, as in `conv2d`.
    """
    steps = np.array(parse_shift(shift), np.int64)
    return _translating(padding_mode, fill, layout, device).call((x, steps))


def parse_shift(shift: Any) -> Pair:
    if type(shift) is tuple and len(shift) == 2:
        down, right = shift
        if type(down) is type(right) is int and abs(down) + abs(right) <= _FARTHEST:
            return shift  # the usual case, in a tenth of the time
    return pair("shift", shift, -_FARTHEST)
