"""A program is a list of steps over buffers. It says what to compute, and names no device."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..problem.arrays import Array, Spec
from ..problem.convolution import Problem
from ..problem.dtypes import DType
from ..problem.stacks import Repeats


class Argument(NamedTuple):
    """One of the caller's arrays. The result is number 0; the inputs and the weights follow."""

    number: int
    spec: Spec


@dataclass(frozen=True, eq=False)
class Constant:
    """A weight that the program brings along."""

    array: Array

    @property
    def spec(self) -> Spec:
        return Spec(self.array.shape, self.array.dtype, self.array.strides)


class Derived(NamedTuple):
    """A weight that NumPy rearranges from one of the caller's, by `function(array, *details)`."""

    number: int
    spec: Spec
    function: Callable[..., Array]
    details: tuple[Hashable, ...] = ()


@dataclass(frozen=True)
class Prepared:
    """What `make` derives from some weights: once for a layer, and in each call of a function.

    Those with equal keys and sources are equal, so that a layer's plans can share them.
    """

    key: Hashable
    sources: tuple[Argument | Constant | Derived, ...]
    make: Callable[..., Any] = field(compare=False)

    def arrays(
        self, buffers: Sequence[Any], on_host: Callable[[Any], Any] = np.asarray
    ) -> list[Any]:
        """The sources themselves, given a call's buffers."""
        return [
            buffers[each.number]
            if isinstance(each, Argument)
            else each.array
            if isinstance(each, Constant)
            else np.ascontiguousarray(each.function(on_host(buffers[each.number]), *each.details))
            for each in self.sources
        ]


@dataclass(frozen=True, eq=False)
class Temporary:
    """An uninitialised array that lasts for one call."""

    shape: tuple[int, ...]
    dtype: DType
    alignment: int = 1  # steps start at the next multiple, for which the shape must leave room


class Operand(NamedTuple):
    buffer: Any  # one of the kinds above
    offset: int = 0  # in bytes

    def at(self, offset: int) -> "Operand":
        return Operand(self.buffer, self.offset + offset)


class Step(NamedTuple):
    operation: str
    problem: Problem  # the shapes, strides and types of its first operand and of its last
    operands: tuple[Operand, ...]  # it writes the last, and reads the others
    details: Any = None  # whatever else the operation needs


class Call(NamedTuple):
    """What a program may depend on, beside its options."""

    inputs: tuple[Spec, ...]
    weights: tuple[Spec, ...] = ()
    out: Spec | None = None
    channels_last: bool = False  # see `interop.arrays.Origin`
    keeps_weights: bool = False  # whether they are prepared only once

    @property
    def weight_and_bias(self) -> tuple[Spec, Spec | None]:
        return self.weights[0], self.weights[1] if len(self.weights) > 1 else None

    def operands(self, result: Spec) -> tuple[Operand, ...]:
        """The inputs, the weights and the result."""
        given = enumerate((result, *self.inputs, *self.weights))
        written, *read = (Operand(Argument(*numbered)) for numbered in given)
        return *read, written


class Program(NamedTuple):
    call: Call
    problem: Problem  # the whole, as the caller sees it
    result: Spec
    steps: list[Step]
    repeats: Repeats = ()  # the steps run for each batch of a stack, which `problem` is one of

    @property
    def is_one_convolution(self) -> bool:
        """Whether it is a forward convolution, whose only step takes the call's own arrays."""
        return self.problem.finds_structure


def one_step(operation: str, call: Call, problem: Problem) -> Program:
    result = Spec(problem.out_shape, problem.out.dtype)
    return Program(call, problem, result, [Step(operation, problem, call.operands(result))])
