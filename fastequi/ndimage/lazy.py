"""Evaluate a filter on a Dask array, lazily. Dask is imported only once one has been seen."""

import functools
from typing import Any

import numpy as np

from ..interop.arrays import as_array, origin_of, placed
from ..problem.arrays import Spec, spec
from ..problem.dtypes import DType
from ..problem.geometry import Slide
from . import host
from .passes import Settings, working_type
from .terms import Filter


def describe(x: Any, output: Any) -> Spec:
    from ..interop import chunked

    return chunked.describe_input(x, output)


def evaluate(whole: Filter, settings: Settings, x: Any, dtype: DType) -> Any:
    """Terms may differ in their modes, so each gathers its own halos."""
    if not x.size or not x.ndim:
        return x.map_blocks(functools.partial(_filtered, whole, settings, dtype), dtype=dtype)
    if len(whole.terms) == 1:
        return _by_windows(whole, settings, x, dtype)
    working = working_type(settings.precision, x.dtype.kind == "c")
    first, *rest = (_by_windows(Filter((term,)), settings, x, working) for term in whole.terms)
    combined = functools.partial(_combined, whole.is_magnitude, dtype)
    rest = [each.rechunk(first.chunks) for each in rest]
    return first.map_blocks(combined, *rest, meta=np.empty_like(first._meta, dtype))


def _by_windows(whole: Filter, settings: Settings, x: Any, dtype: DType) -> Any:
    from ..interop import chunked

    slides = tuple(
        Slide(size, each.taps, 1, 1, each.before, each.after, each.mode, 0.0)
        for size, each in zip(x.shape, whole.terms[0].windows, strict=True)
    )
    function = functools.partial(_on_block, whole, settings, dtype)
    return chunked.map_windows(function, x, slides, None, dtype, name="ndimage")


def _on_block(whole: Filter, settings: Settings, dtype: DType, x: Any, block: Any) -> Any:
    (term,) = whole.terms
    windows = tuple(
        window._replace(before=before, after=after)
        for window, (before, after) in zip(term.windows, block.padding, strict=True)
    )
    return _filtered(whole._replace(terms=(term._replace(windows=windows),)), settings, dtype, x)


def _filtered(whole: Filter, settings: Settings, dtype: DType, chunk: Any) -> Any:
    x, windows = as_array("input", chunk), whole.terms[0].windows
    out = np.empty([each.outputs(n) for each, n in zip(windows, x.shape, strict=False)], dtype)
    host.evaluator(whole, settings, spec(x), spec(out))(x, out)
    return placed(out, origin_of("input", chunk))


def _combined(is_magnitude: bool, dtype: DType, *chunks: Any) -> Any:
    out = np.empty(chunks[0].shape, dtype)
    host.combine([as_array("input", each).copy() for each in chunks], is_magnitude, out)
    return placed(out, origin_of("input", chunks[0]))
