"""Turn arguments as they were written into cache keys, quickly."""

from typing import Any

import numpy as np

from ..options import integer, parse_options
from ..recall import remembered

_INT = {int}
recall_options = remembered(parse_options)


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
