"""The path that every public call takes: accept its arrays, find its executable, run, wrap."""

import copy
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from numpy import empty, ndarray

from ..cpu.engine import threads
from ..dispatch import dispatch
from ..interop.arrays import (
    NUMPY,
    Origin,
    accept,
    accept_out,
    as_operand,
    detached,
    is_plain_out,
    overlap,
)
from ..interop.carriers import Carrier, is_carrier
from ..interop.regridding import Regridding, to_centres
from ..problem.arrays import Array, Spec, spec
from ..problem.convolution import Problem
from ..problem.meaning import is_chunked
from ..program.steps import Call, Program
from .recall import CACHED_PLANS, remembered

Arrays = tuple[Any, ...]
Describe = Callable[..., Program]  # of a `Call` and of the options as the user wrote them
Kept = TypeVar("Kept")

_PLANS_OF_A_LAYER = 64


class PlanCache(dict[Hashable, Any]):
    """It drops its oldest entries. Threads need no lock."""

    def __init__(self, size: int) -> None:
        self._size = size

    def add(self, key: Hashable, value: Kept) -> Kept:
        self[key] = value
        for old in list(self)[: -self._size]:
            self.pop(old, None)
        return value


PLANS = PlanCache(CACHED_PLANS)  # of all functions


class Operation:
    """A public function with its options, waiting for its arrays.

    `names` are those of the arrays, for messages: first the `inputs`, then the weights. The first
    decides the result's kind and device. If that is a Dask array, `lazy` takes over the call.
    If it has coordinates, `regrid` says where they go, given the problem and its shape.
    """

    def __init__(
        self,
        describe: Describe,
        *options: Any,
        names: tuple[str, ...] = ("x", "weight", "bias"),
        inputs: int = 1,
        lazy: Callable[..., Any] | None = None,
        regrid: Callable[[Problem, tuple[int, ...]], Regridding] = to_centres,
        remake: Callable[..., "Operation"] | None = None,  # the same function with other options
    ) -> None:
        self.describe, self.options = describe, options
        self.names, self.inputs, self.lazy = names, inputs, lazy
        self._regrid, self._remake = regrid, remake
        self.plans, self._identity = PLANS, object()  # in keys, where `self` would make a cycle
        self.weights: Arrays = ()  # a layer's, which its calls leave out
        self._shared: Any = None

    def call(self, arrays: Arrays, out: Any = None, stream: Any = None) -> Any:
        """A hot loop's plain NumPy arrays need no accepting and no wrapping, and go straight on."""
        if stream is not None:
            return self._call_any(arrays, out, stream)
        key: Any = self._identity, threads.count
        for array in arrays:
            if type(array) is not ndarray:
                return self._call_any(arrays, out, stream)
            key = key, array.shape, array.dtype, array.strides  # nesting is quicker than joining
        if out is None:
            executable = self.plans.get(key) or self._plan(key, arrays, None, NUMPY)
            out = empty(executable.shape, executable.dtype)
        elif self.inputs == 1 and is_plain_out(out, arrays[0]):
            key = key, out.shape, out.dtype, out.strides, None  # unlike a further array's items
            executable = self.plans.get(key) or self._plan(key, arrays, out, NUMPY)
        else:
            return self.call_accepted(arrays[0], NUMPY, arrays[1:], out)
        executable.run((out,) + arrays + executable.kept)  # noqa: RUF005 (unpacking is slower)
        return out

    def _call_any(self, arrays: Arrays, out: Any, stream: Any) -> Any:
        x, others = arrays[0], arrays[1:]
        if type(x) is not ndarray and self.inputs == 1 and is_carrier(x):
            return self._call_carrier(Carrier(self.names[0], x), others, out, stream)
        x, origin = accept(self.names[0], x, stream)
        return self.call_accepted(x, origin, others, out)

    def _call_carrier(self, x: Carrier, others: Arrays, out: Any, stream: Any) -> Any:
        """Whatever the result cannot keep is refused before the call writes anything."""
        options = x.in_unit("fill", self.options)
        if options is not self.options and self._remake:
            return self._remake(*options)._call_carrier(x, others, out, stream)
        others = tuple(
            as_operand(name, x.in_unit(name, array) if name == "bias" else array)
            for name, array in zip(self.names[1:], others, strict=False)
        )
        problem, regridding = self._outline(x.values, others + self.weights)
        omits = problem.options.nan_policy == "omit"
        values = x.with_nans(problem.types.precision) if omits else x.unmasked()
        x.check_activation(problem.options.activation)
        wrap = x.wrapper(regridding)
        plain_out = None if out is None else x.plain_out(out)
        if self.lazy and is_chunked(values):
            result = self.lazy(self, values, others + self.weights, out, stream)
        else:
            result = self.call_accepted(*accept(x.name, values, stream), others, plain_out)
        return wrap(result) if plain_out is out else out

    def _outline(self, x: Any, weights: Arrays) -> tuple[Problem, Regridding]:
        """They are kept among the plans, since checking a call takes longer than a small one."""
        specs = tuple(Spec(array.shape, array.dtype) for array in (x, *weights))
        key = self._identity, specs
        if known := self.plans.get(key):
            return known
        problem = self.program(Call(specs[:1], specs[1:])).problem
        return self.plans.add(key, (problem, self._regrid(problem, x.shape)))

    def call_accepted(self, x: Any, origin: Origin, others: Arrays = (), out: Any = None) -> Any:
        arrays: Arrays = (x,)
        for array in others:
            arrays += (as_operand(self.names[len(arrays)], array),)
        stream, result = origin.stream, None
        place = origin.channels_last, origin.device, stream is None
        key: Any = self._identity, threads.count, place
        if out is not None:
            result = accept_out(out, origin)
            key += result.shape, result.dtype, result.strides
            for n in range(self.inputs):  # weights are safe, since they are prepared first
                if overlap(arrays[n], result):
                    arrays = *arrays[:n], detached(arrays[n], origin), *arrays[n + 1 :]
        for array in arrays:
            key = key, type(array), array.shape, array.dtype, array.strides
        executable = self.plans.get(key) or self._plan(key, arrays, result, origin)

        if out is None:
            result = origin.empty(executable.shape, executable.dtype)
        buffers = (result,) + arrays + executable.kept  # noqa: RUF005
        if stream is None:
            executable.run(buffers)
        else:
            executable.run_on(stream, buffers)
        return origin.wrap(result) if out is None else out

    def _plan(self, key: Hashable, arrays: Any, out: Any, origin: Origin) -> Any:
        specs = tuple(map(spec, arrays))
        return self.plans.add(key, self.plan(specs, None if out is None else spec(out), origin))

    def plan(self, arrays: tuple[Spec, ...], out: Spec | None, origin: Origin = NUMPY) -> Any:
        """A new executable for arrays like these."""
        inputs, weights = arrays[: self.inputs], (*arrays[self.inputs :], *map(spec, self.weights))
        call = Call(inputs, weights, out, origin.channels_last, bool(self.weights))
        has_stream = origin.stream is not None
        executable = dispatch(self.program, call, origin.device, has_stream, threads.count)
        return executable.keep(self.weights, self._shared) if self.weights else executable

    def program(self, call: Call) -> Program:
        return self.describe(call, *self.options)


def operation(describe: Describe, **keywords: Any) -> Callable[..., Operation]:
    """A function from options to their `Operation`. Equal options give the same one."""

    @remembered
    def with_options(*options: Any) -> Operation:
        return Operation(describe, *options, remake=with_options, **keywords)

    return with_options


class LayerWeights:
    """A layer's weights, with the plans that hold them as each has prepared them."""

    def __init__(self, *weights: Array) -> None:
        self._weights, self.plans = weights, PlanCache(_PLANS_OF_A_LAYER)
        self._shared: WeakValueDictionary[Any, Any] = WeakValueDictionary()

    def bound(self, function: Operation) -> Operation:
        layer = copy.copy(function)
        layer.weights, layer.plans, layer._shared = self._weights, self.plans, self._shared
        return layer
