"""Turn arguments as they were written into cache keys, quickly."""

from functools import lru_cache
from typing import Any

import numpy as np

from ..functional import has_only_integers
from ..options import Options, integer, parse_options

_INT = {int}
_parsed = lru_cache(256, typed=True)(parse_options)


def recall_options(stride: Any, padding: Any, dilation: Any, *rest: Any) -> Options:
    """`parse_options`, remembered."""
    if has_only_integers(stride) and has_only_integers(padding) and has_only_integers(dilation):
        try:
            return _parsed(stride, padding, dilation, *rest)
        except TypeError:
            pass  # perhaps only unhashable; if not, it is raised again
    return parse_options(stride, padding, dilation, *rest)


def integers(name: str, value: Any) -> Any:
    """None, an `int` or a tuple of them."""
    if value is None or type(value) is int:
        return value
    if type(value) is tuple and _INT.issuperset(map(type, value)):
        return value
    if isinstance(value, tuple | list) or np.ndim(value) == 1:
        return tuple([item if type(item) is int else integer(name, item, 0) for item in value])
    if np.ndim(value):
        raise TypeError(
            f"{name} must be a tuple of integers, got an array of shape {np.shape(value)}"
        )
    return integer(name, value, 0)
