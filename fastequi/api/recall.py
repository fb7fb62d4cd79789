"""Remember what a function made of arguments as users write them, so that they are parsed once."""

import contextlib
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from ..problem.meaning import bare

CACHED_PLANS = 256
_MOST_ITEMS = 8
_SCALARS = frozenset({int, float, bool, str, type(None)})
Result = TypeVar("Result")


def remembered(function: Callable[..., Result], trusted: int = 0) -> Callable[..., Result]:
    """`function` behind a cache that tells equal values of different types apart.

    (2.0, 2) equals (2, 2), but is no stride. The first `trusted` arguments are the library's own,
    so their items' types are not compared. Lists and arrays count by their present values.
    """

    @lru_cache(CACHED_PLANS, typed=True)
    def quickly(*arguments: Any) -> tuple[Result, list[tuple[int, Any]]]:
        """`typed` does not look inside tuples, so these are returned for the caller to compare."""
        if _holds_an_array(arguments[trusted:]):
            raise TypeError  # a tensor's hash stays the same when it is changed in place
        given = enumerate(arguments[trusted:], trusted)
        return function(*arguments), [item for item in given if type(item[1]) is tuple]

    @lru_cache(CACHED_PLANS)
    def thoroughly(arguments: tuple[Any, ...], types: Any) -> Result:
        return function(*arguments)

    def recall(*arguments: Any) -> Result:
        try:
            result, tuples = quickly(*arguments)
            if not tuples:
                return result
            for index, seen in tuples:
                if arguments[index] is not seen and not _same_types(arguments[index], seen):
                    break
            else:
                return result
        except TypeError:
            pass  # perhaps only unhashable; if not, it is raised again below
        with contextlib.suppress(TypeError):
            plain = _by_value(arguments[trusted:])
            return thoroughly(arguments[:trusted] + plain, _types(plain))
        return function(*arguments)

    return recall


def _by_value(value: Any) -> Any:
    """Lists and arrays as tuples. It raises a `TypeError` for an array that is no option."""
    if type(value) is tuple or type(value) is list:
        return tuple([item if type(item) in _SCALARS else _by_value(item) for item in value])
    if isinstance(value, tuple) or not _holds_an_array(value):
        return value
    if math.prod(getattr(value, "shape", [math.inf])) > _MOST_ITEMS:
        raise TypeError
    if hasattr(type(value), "unit"):  # even a pure number is converted: 1 is 100 in per cent
        raise TypeError
    return _by_value(bare("an option", value).tolist())


def _types(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([_types(item) if type(item) is tuple else type(item) for item in items])


def _holds_an_array(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_an_array, value))
    return hasattr(type(value), "__array__") and not isinstance(value, np.generic)


def _same_types(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    for index, item in enumerate(first):
        other = second[index]
        if item is not other and (
            type(item) is not type(other) or (type(item) is tuple and not _same_types(item, other))
        ):
            return False
    return True
