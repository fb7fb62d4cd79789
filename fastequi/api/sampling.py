"""Polyphase sampling, which moves values and changes none."""

from typing import Any

import numpy as np

from ..interop.arrays import NUMPY, accept, as_array, placed
from ..interop.carriers import Carrier, is_carrier
from ..interop.regridding import by_phase
from ..problem.meaning import is_chunked
from ..problem.options import PairLike
from ..program import toolkit
from . import lazy
from .calls import operation
from .polyphase import strongest

_downsampling = operation(toolkit.downsampling)
_upsampling = operation(toolkit.upsampling, names=("y", "phase"))


def polyphase_downsample2d(
    x: Any,
    stride: PairLike = 2,
    phase: Any = None,
    *,
    layout: str | None = None,
    device: str | None = None,
) -> tuple[Any, Any]:
    """Keep, for each sample, the grid `x[p::s, q::s]` of largest L2 norm over all channels.

    Any circular shift of `x` then gives a circular shift of the result (Chaman and Dokmanic 2021).

    Args:
        stride: an integer or a pair, which must divide the size of `x`.
        phase: the grids to keep instead: (N, 2) integers, or one pair for every sample.

    Returns:
        The samples, and their (N, 2) phases. An input with no batch axis has N = 1.
    """
    sampling = _downsampling(stride, layout, device)
    if type(x) is not np.ndarray and is_carrier(x):
        if is_chunked(x):
            return lazy.resample(sampling, x, phase)
        carrier = Carrier("x", x)
        y, phase = polyphase_downsample2d(
            carrier.unmasked(), stride, phase, layout=layout, device=device
        )
        return carrier.wrapper(by_phase(y.ndim, layout))(y), phase
    x, origin = accept("x", x)
    chosen = (
        strongest(x, origin, stride, layout, device) if phase is None else as_array("phase", phase)
    )
    y = (
        sampling.call((x, chosen))
        if origin is NUMPY
        else sampling.call_accepted(x, origin, (chosen,))
    )
    if phase is not None:
        given, chosen = chosen, np.empty((x.shape[0] if x.ndim == 4 else 1, 2), np.int64)
        chosen[:] = given
    return y, placed(chosen, origin)


def polyphase_upsample2d(
    y: Any,
    phase: Any,
    stride: PairLike = 2,
    *,
    layout: str | None = None,
    device: str | None = None,
) -> Any:
    """Put `y` back on the grid that `polyphase_downsample2d` took it from, with zeros between."""
    sampling = _upsampling(stride, layout, device)
    if type(y) is not np.ndarray and is_carrier(y):
        if is_chunked(y):
            return lazy.resample(sampling, y, phase)[0]
        carrier = Carrier("y", y)
        fine = polyphase_upsample2d(carrier.unmasked(), phase, stride, layout=layout, device=device)
        return carrier.wrapper(by_phase(fine.ndim, layout))(fine)
    return sampling.call((y, as_array("phase", phase)))
