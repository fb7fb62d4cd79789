"""A program made ready for one device: its steps planned and compiled, its buffers numbered."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, Self

from .steps import Prepared, Program, Step, Temporary

Buffers = tuple[Any, ...]
Shared = MutableMapping[Prepared, Any]  # what a layer's executables have prepared so far


class Executable(ABC):
    """Its buffers are the result, the inputs, the weights, the prepared and the temporaries."""

    gpu: Any = None
    device: str  # in words
    # Of the caller's arrays and then `kept`. It is an attribute, so that it can be machine code.
    run: Callable[[Buffers], None]

    def __init__(self, program: Program) -> None:
        self.program, self.shape, self.dtype = program, *program.result[:2]
        self.kept: Buffers = ()  # see `keep`
        self.launches = list(self._expand(program.steps))
        used = dict.fromkeys(each.buffer for launch in self.launches for each in launch.operands)
        self.prepared = [buffer for buffer in used if isinstance(buffer, Prepared)]
        self.temporaries = [buffer for buffer in used if isinstance(buffer, Temporary)]
        self.first_weight = 1 + len(program.call.inputs)
        first_own = self.first_weight + len(program.call.weights)
        own = enumerate([*self.prepared, *self.temporaries], first_own)
        self._numbers = {buffer: number for number, buffer in own}

    def _expand(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            yield from self._expand(self.plan(item)) if isinstance(item, Step) else [item]

    def number(self, buffer: Any) -> int:
        return int(self._numbers.get(buffer) or buffer.number)

    def keep(self, weights: Buffers, shared: Shared) -> Self:
        """A copy that holds the weights, prepared for good. Its calls pass none."""
        made = {each: shared.get(each) for each in self.prepared}
        missing = [each for each, buffer in made.items() if buffer is None]
        buffers = *[None] * self.first_weight, *weights
        made.update(zip(missing, self.prepare(missing, buffers), strict=True))
        shared.update(made)
        bound = copy.copy(self)
        bound.kept = *weights, *made.values()
        return bound

    @abstractmethod
    def plan(self, step: Step) -> Iterable[Any]:
        """The device's launches for a step, each with `operands`, or simpler steps."""

    @abstractmethod
    def prepare(self, wanted: list[Prepared], buffers: Buffers) -> list[Any]:
        """Make these from the weights among the buffers, in memory that lasts."""

    @abstractmethod
    def notes(self) -> dict[str, str]:
        """What a printed plan says of a convolution."""

    @abstractmethod
    def run_on(self, stream: int | None, buffers: Buffers) -> None:
        """`run`, on a CUDA stream."""
