"""Make a function's twins for one and for three axes, from its own code."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

from .calls import Describe, Operation, operation

Function = TypeVar("Function")


def by_rank(describe: Describe, **keywords: Any) -> dict[int, Callable[..., Operation]]:
    """`calls.operation` for each number of spatial axes."""
    return {n: operation(functools.partial(describe, rank=n), **keywords) for n in (1, 2, 3)}


def of_rank(function: Function, rank: int, summary: str, **operations: Any) -> Function:
    """A 2-D function for another number of axes: the same code, which calls these `operations`."""
    model: Any = function
    name = model.__name__.replace("2d", f"{rank}d")
    copy: Any = types.FunctionType(
        model.__code__, model.__globals__ | operations, name, model.__defaults__
    )
    copy.__kwdefaults__, copy.__annotations__ = model.__kwdefaults__, model.__annotations__
    copy.__qualname__, copy.__doc__ = name, summary
    return copy
