"""Evaluate a filter on arrays that lie on a GPU."""

import functools
from typing import Any

from ..cuda import driver
from ..cuda.work import on_host
from ..problem.arrays import Array, DeviceArray, spec
from . import host, passes
from .passes import Settings
from .terms import Filter


def evaluate(
    whole: Filter, settings: Settings, x: DeviceArray, out: DeviceArray, origin: Any
) -> None:
    """What takes more than convolutions goes by way of the host."""
    term = whole.terms[0]
    if 0 in x.shape:
        return
    is_direct = x.shape and host.needs_only_passes(whole, settings, x.dtype, out.dtype)
    if is_direct and not host.may_hide_nonfinite(term, x.dtype):
        empty = functools.partial(origin.empty, dtype=settings.precision)
        passes.in_turn(term, settings, x, out, empty)
        return

    def run(result: Array, given: Array) -> None:
        host.evaluator(whole, settings, spec(given), spec(result))(given, result)

    on_host(driver.gpu(origin.device), origin.stream, run, out, x)
