"""Records: NamedTuples of 64-bit integers, possibly nested, that planners hand to kernels."""

import functools
import typing
from collections.abc import Iterator
from typing import Any, TypeAlias

Address: TypeAlias = int  # of data
Routine: TypeAlias = int  # the address of compiled code


@functools.cache
def members_of(layout: Any) -> list[Any]:
    return list(typing.get_type_hints(layout).values()) if hasattr(layout, "_fields") else []


@functools.cache
def size_of(layout: Any) -> int:
    return sum(size_of(member) for member in members_of(layout)) or 8


def rebuild(words: Iterator[Any], layout: Any) -> Any:
    """The reverse of `flatten`."""
    fields = [rebuild(words, member) for member in members_of(layout)]
    return layout(*fields) if fields else next(words)


def flatten(record: Any) -> Iterator[Any]:
    for field in record:
        if isinstance(field, tuple | list):
            yield from flatten(field)
        else:
            yield field
