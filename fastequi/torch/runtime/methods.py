"""Subclasses whose every method runs under the module's rules."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from .passes import under

_BOUND_LATE = staticmethod, classmethod, functools.partialmethod, functools.singledispatchmethod


def _is_own_code(name: str) -> bool:
    """Not what every module has, such as `to` and `state_dict`."""
    if name in ("forward", "__call__"):
        return True
    return not (name.startswith(("__", "fastequi_")) or hasattr(nn.Module, name))


def ruled(function: Callable[..., Any], is_forward: bool = False) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return under(self.fastequi_rules(), function, (self, *args), kwargs, is_forward)

    def generator(self: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        steps, sent = function(self, *args, **kwargs), None

        def step(*_: Any, **__: Any) -> Any:
            return steps.send(sent)

        try:
            while True:
                sent = yield under(self.fastequi_rules(), step, args, kwargs, False)
        except StopIteration as end:
            return end.value

    return functools.wraps(function)(generator if inspect.isgeneratorfunction(function) else method)


class _Unbound:
    """A static method or the like, which has rules only if it is reached through a module."""

    def __init__(self, member: Any) -> None:
        self.member = member

    def __get__(self, module: Any, owner: Any) -> Any:
        function = self.member.__get__(module, owner)
        if module is None:
            return function
        return lambda *args, **kwargs: under(module.fastequi_rules(), function, args, kwargs, False)


def ruled_members(base: type) -> dict[str, Any]:
    """What a subclass of `base` must override."""
    members: dict[str, Any] = {}
    for name in filter(_is_own_code, dir(base)):
        member = inspect.getattr_static(base, name)
        if member is vars(nn.Module).get(name):
            continue
        if isinstance(member, FunctionType):
            members[name] = ruled(member, name in ("forward", "__call__"))
        elif isinstance(member, _BOUND_LATE):
            members[name] = _Unbound(member)
        elif type(member) is property and member.fget:
            members[name] = member.getter(ruled(member.fget))
    return members
