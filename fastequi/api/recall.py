"""Remember what a function made of arguments as users write them, so that they are parsed once."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

CACHED_PLANS = 256
_MOST_ITEMS = 8  # a larger array is no option, and is left for `function` to refuse
Result = TypeVar("Result")


def remembered(function: Callable[..., Result], trusted: int = 0) -> Callable[..., Result]:
    """`function` behind a cache that tells equal values of different types apart.

    (2.0, 2) equals (2, 2), but is no stride. The first `trusted` arguments are the library's own,
    so their items' types are not compared. Lists and arrays count by their present values.
    """

    @lru_cache(CACHED_PLANS, typed=True)
    def cached(*arguments: Any) -> tuple[Result, list[tuple[int, Any]]]:
        if _holds_an_array(arguments[trusted:]):
            raise TypeError  # a tensor's hash stays the same when it is changed in place
        given = enumerate(arguments[trusted:], trusted)
        return function(*arguments), [item for item in given if type(item[1]) is tuple]

    def recall(*arguments: Any) -> Result:
        try:
            result, tuples = cached(*arguments)
        except TypeError:  # perhaps only unhashable; if not, it is raised again below
            try:
                arguments = *arguments[:trusted], *map(_by_value, arguments[trusted:])
                result, tuples = cached(*arguments)
            except TypeError:
                tuples = None
        if tuples is not None:
            for index, seen in tuples:
                if arguments[index] is not seen and not _same_types(arguments[index], seen):
                    break
            else:
                return result
        return function(*arguments)

    return recall


def _by_value(value: Any) -> Any:
    if type(value) is list or type(value) is tuple:
        return tuple(map(_by_value, value))
    is_array = type(value) is np.ndarray or type(value).__name__ == "Tensor"
    return (
        _by_value(value.tolist()) if is_array and math.prod(value.shape) <= _MOST_ITEMS else value
    )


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
