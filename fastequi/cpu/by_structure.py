"""Put off planning a convolution until its weight's values are known, if they could matter."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..problem.structure import Structure
from ..program.executable import Buffers, Shared
from ..program.steps import Program, Step
from .backend import SMALL_BYTES, CpuExecutable
from .conv import analysis

_Plans = Callable[[Structure | None], CpuExecutable]
_NOTHING = None, None, ()
_REMEMBERED = 16  # structures, and small weights
_MOST_KEPT_BYTES = 1 << 20  # of a structured weight, which is quicker to compare than to analyse


def executable_for(program: Program, available: int) -> Any:
    if program.is_one_convolution and analysis.may_have_structure(program.steps[0].problem):
        return _ByStructure(program, available)
    return CpuExecutable(program, available)


def _planned(program: Program, available: int, structure: Structure | None) -> CpuExecutable:
    if structure:  # whose weights are always contiguous copies
        copies = tuple(weight._replace(strides=None) for weight in program.call.weights)
        call, problem = program.call._replace(weights=copies), program.steps[0].problem
        step = Step(
            "convolution", replace(problem, structure=structure), call.operands(program.result)
        )
        program = program._replace(call=call, steps=[step])
    return CpuExecutable(program, available)


def _structure(program: Program, weights: Buffers) -> Structure | None:
    found = analysis.find(program.steps[0].problem, *weights)
    return found and found.structure


def _for_content(program: Program, plans: _Plans, *content: bytes) -> CpuExecutable:
    """For the bytes of a weight and of any bias, which no other thread can change.

    It holds them if they have a structure.
    """
    specs = zip(program.call.weights, content, strict=False)
    weights = tuple(np.ndarray(spec.shape, spec.dtype, data) for spec, data in specs)
    structure = _structure(program, weights)
    return plans(structure).keep(weights, {}) if structure else plans(None)


class _ByStructure:
    """It stands in for an `Executable`, and has one for each structure that it has met."""

    kept, gpu, device = (), None, CpuExecutable.device

    def __init__(self, program: Program, available: int) -> None:
        self.program, self.shape, self.dtype = program, *program.result[:2]
        self._plans = functools.lru_cache(_REMEMBERED)(
            functools.partial(_planned, program, available)
        )
        size = sum(weight.nbytes for weight in program.call.weights)
        self._is_small, self._may_keep = size <= SMALL_BYTES, size <= _MOST_KEPT_BYTES
        # A loop often takes turns with a few kernels of one shape, such as Sobel's two.
        self._for_content = functools.lru_cache(_REMEMBERED if self._is_small else 0)(
            functools.partial(_for_content, program, self._plans)
        )
        self._last: Any = _NOTHING  # the weights' bytes, and their executable's `run` and `kept`

    def keep(self, weights: Buffers, shared: Shared) -> CpuExecutable:
        bound = self._plans(_structure(self.program, weights)).keep(weights, shared)
        bound.device = self.device
        return bound

    def run(self, buffers: Buffers) -> None:
        last_content, run, kept = self._last
        if last_content or self._is_small or _structure(self.program, buffers[2:]):
            content = buffers[2].tobytes(), buffers[3].tobytes() if len(buffers) > 3 else b""
            if content != last_content:
                executable = self._for_content(*content)
                run, kept = executable.run, executable.kept
                is_kept = self._is_small or (self._may_keep and kept)
                self._last = (content, run, kept) if is_kept else _NOTHING
            run(buffers[:2] + kept if kept else buffers)
        else:
            self._plans(None).run(buffers)

    def run_on(self, stream: int | None, buffers: Buffers) -> None:
        self.run(buffers)
