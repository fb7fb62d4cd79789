"""The path that every public call takes: accept its arrays, find its executable, run, wrap."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from ..cpu.engine import threads
from ..dispatch import dispatch
from ..interop.arrays import NUMPY, Origin, accept, accept_out, as_operand, detached, overlap
from ..problem.arrays import Array, DeviceArray, Spec, spec
from ..problem.meaning import is_chunked
from ..program.steps import Call, Program
from .recall import remembered

Arrays = tuple[Any, ...]
Describe = Callable[..., Program]  # of a `Call` and of the options as the user wrote them
Kept = TypeVar("Kept")

_PLANS_OF_A_LAYER = 64


def _plan(key: Any, *options: Any) -> Any:
    """See `Operation.call` for the key, which is made of plain tuples for speed."""
    (describe, inputs, keeps_weights), thread_count, channels_last, home, has_stream, *arrays = key
    out, *given = (array and Spec._make((*array[:3], array[3] is DeviceArray)) for array in arrays)
    call = Call(tuple(given[:inputs]), tuple(given[inputs:]), out, channels_last, keeps_weights)
    return dispatch(lambda call: describe(call, *options), call, home, has_stream, thread_count)


cached_plan = remembered(_plan, trusted=1)


class Operation:
    """A public function, but for its signature.

    `names` are those of its arrays, for messages: first the `inputs`, then the weights. The first
    decides the result's kind and device. If that is a Dask array, `lazy` takes over the call.
    """

    find: Any = staticmethod(cached_plan)

    def __init__(
        self,
        describe: Describe,
        names: tuple[str, ...] = ("x", "weight", "bias"),
        inputs: int = 1,
        lazy: Callable[..., Any] | None = None,
        keeps_weights: bool = False,
    ) -> None:
        self.describe, self.names, self.inputs = describe, names, inputs
        self.lazy, self._kind = lazy, (describe, inputs, keeps_weights)

    def call(
        self,
        x: Any,
        others: Arrays,
        options: Any,
        out: Any = None,
        stream: Any = None,
        origin: Origin = NUMPY,
    ) -> Any:
        """`origin` is given only if x has been accepted already."""
        if (type(x) is not np.ndarray or stream is not None) and origin is NUMPY:
            if self.lazy and is_chunked(x):
                return self.lazy(self.describe, x, others, options, out, stream)
            x, origin = accept(self.names[0], x, stream)
        for array in others:
            if type(array) is not np.ndarray:
                others = tuple(map(as_operand, self.names[1:], others))
                break
        result, stream = out, origin.stream
        if out is not None:
            result = accept_out(out, origin)
            x = detached(x, origin) if overlap(x, result) else x
            if self.inputs > 1:  # weights need no such care, since they are prepared first
                others = tuple(detached(a, origin) if overlap(a, result) else a for a in others)

        key: Any = (
            self._kind,
            threads.count,
            origin.channels_last,
            origin.device,
            stream is not None,
            None if out is None else (result.shape, result.dtype, result.strides, type(result)),
            (x.shape, x.dtype, x.strides, type(x)),
        )
        for array in others:
            key += ((array.shape, array.dtype, array.strides, type(array)),)
        executable = self.find(key, *options)

        if out is None:
            empty = np.empty if origin is NUMPY else origin.empty
            result = empty(executable.shape, executable.dtype)
        buffers = (result, x) + others + executable.kept  # noqa: RUF005 (unpacking is slower)
        if stream is None:
            executable.run(buffers)
        else:
            executable.run_on(stream, buffers)
        return out if out is not None else result if origin is NUMPY else origin.wrap(result)


class LayerOperation(Operation):
    """An operation with fixed weights and last options, which its calls leave out.

    It holds its latest executables, each with the weights prepared as that one needs them.
    """

    def __init__(self, operation: Operation, weights: tuple[Array, ...], options: Any) -> None:
        def lazy(describe: Describe, x: Any, _: Arrays, first: Any, *rest: Any) -> Any:
            return operation.call(x, weights, (*first, *options), *rest)

        super().__init__(operation.describe, operation.names, 1, operation.lazy and lazy, True)
        self._weights, self._options = weights, options
        self._shared: WeakValueDictionary[Any, Any] = WeakValueDictionary()
        self.latest: dict[Hashable, Any] = {}

    def find(self, key: Any, *options: Any) -> Any:
        whole = key + options
        return self.latest.get(whole) or self.remember(whole, self._bind(key, *options))

    def _bind(self, key: Any, *options: Any) -> Any:
        executable = _plan((*key, *map(spec, self._weights)), *options, *self._options)
        return executable.keep(self._weights, self._shared)

    def for_host(self, x: Spec, out: Spec | None) -> Any:
        """The executable for NumPy arrays like these."""
        return self._bind((self._kind, threads.count, False, None, False, out, x))

    def remember(self, key: Hashable, value: Kept) -> Kept:
        self.latest[key] = value
        for old in list(self.latest)[:-_PLANS_OF_A_LAYER]:
            self.latest.pop(old, None)  # another thread may have been first
        return value
