"""Put off planning a convolution until its weight's values are known, if they could matter."""

import functools
from dataclasses import replace
from typing import Any

from ..problem.structure import Structure
from ..program.executable import Buffers, Shared
from ..program.steps import Program, one_step
from .backend import SMALL_BYTES, CpuExecutable
from .conv import analysis

_STRUCTURES = 16  # for which one call of a function keeps plans
_MOST_KEPT_BYTES = 1 << 20  # of a structured weight, which is quicker to compare than to analyse


def executable_for(program: Program, available: int) -> Any:
    if program.is_one_convolution and analysis.may_have_structure(program.problem):
        return _ByStructure(program, available)
    return CpuExecutable(program, available)


def _planned(program: Program, available: int, structure: Structure | None) -> CpuExecutable:
    if structure:  # whose weights are always contiguous copies
        copies = tuple(weight._replace(strides=None) for weight in program.call.weights)
        problem = replace(program.problem, structure=structure)
        program = one_step("convolution", program.call._replace(weights=copies), problem)
    return CpuExecutable(program, available)


class _ByStructure:
    """It stands in for an `Executable`, and has one for each structure that it has met."""

    kept, gpu, device = (), None, CpuExecutable.device

    def __init__(self, program: Program, available: int) -> None:
        self.program, self.shape, self.dtype = program, *program.result[:2]
        self._plans = functools.lru_cache(_STRUCTURES)(
            functools.partial(_planned, program, available)
        )
        self._weight_bytes = sum(weight.nbytes for weight in program.call.weights)
        self._last: Any = None, None  # the weights' bytes, and an executable that holds them

    def _structure(self, weights: Buffers) -> Structure | None:
        found = analysis.find(self.program.problem, *weights)
        return found and found.structure

    def keep(self, weights: Buffers, shared: Shared) -> CpuExecutable:
        bound = self._plans(self._structure(weights)).keep(weights, shared)
        bound.device = self.device
        return bound

    def run(self, buffers: Buffers) -> None:
        weights, (last_content, executable) = buffers[2:], self._last
        is_compared = last_content or self._weight_bytes <= SMALL_BYTES
        content = [weight.tobytes() for weight in weights] if is_compared else None
        if content is None or content != last_content:
            if self._structure(weights) is None:
                executable = self._plans(None)
            else:  # on a copy, which no other thread can change between the plan and its table
                weights = tuple(weight.copy() for weight in weights)
                executable, content = self.keep(weights, {}), [each.tobytes() for each in weights]
            most = _MOST_KEPT_BYTES if executable.kept else SMALL_BYTES
            self._last = (content, executable) if self._weight_bytes <= most else (None, None)
        executable.run(buffers[:2] + executable.kept if executable.kept else buffers)

    def run_on(self, stream: int | None, buffers: Buffers) -> None:
        self.run(buffers)
