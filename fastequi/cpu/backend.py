"""Run a program on the CPU."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ..kernels.cpu.engine import launch, target
from ..problem.arrays import Array
from ..problem.stacks import Repeats
from ..program.executable import Buffers, Executable, Shared
from ..program.steps import Prepared, Program, Step, Temporary
from .convolution import convolution
from .engine import jobs
from .engine.jobs import Launch, Planned, Script, StepPlanner
from .toolkit import local, moving, planes, pooling
from .transposed import folding, phases
from .weight_grad import tilings

_PLANNERS: dict[str, StepPlanner] = {
    "convolution": convolution,
    "phases": phases.phases,
    "fold": folding.fold,
    "weight gradient": tilings.weight_gradient,
    "max": pooling.windows,
    "average": pooling.average,
    "global max": planes.whole_planes,
    "global average": planes.whole_planes,
    "global rms": planes.whole_planes,
    "stage of a mean": planes.one_stage,
    "translate": moving.translation,
    "downsample": moving.sampling,
    "upsample": moving.sampling,
    "clear phases": moving.clear_phases,
    "locally connected": local.locally_connected,
}
_BATCHES_FOR_A_THREAD = 4  # with so many, no batch need be divided
SMALL_BYTES = 16 << 10


class CpuExecutable(Executable):
    device = f"cpu ({target.NAME})"

    def __init__(self, program: Program, available: int) -> None:
        batches = math.prod(axis.size for axis in program.repeats)
        is_divided = batches < _BATCHES_FOR_A_THREAD * available or not program.is_one_convolution
        self._available = available if is_divided else 1
        super().__init__(program)
        if program.repeats and not self.temporaries:
            self.launches = [_repeating(each, program.repeats, available) for each in self.launches]
        launchers = [self._compile(each) for each in self.launches]
        runs, self.jobs = [each.run for each in launchers], [each.job for each in launchers]
        if len(runs) == 1 and not self.temporaries:
            self._run_prepared = runs[0]
        else:
            self._run_prepared = functools.partial(_run_all, runs, self.temporaries)
        if program.repeats and self.temporaries:  # which the batches use in turn
            self._run_prepared = functools.partial(
                _run_batches, self._run_prepared, program.repeats
            )
        self.run = self._with_preparation() if self.prepared else self._run_prepared

    def plan(self, step: Step) -> Planned:
        return _PLANNERS[step.operation](step, self._available)

    def _compile(self, planned: Launch | Script) -> jobs.Launcher:
        if isinstance(planned, Script):
            runs = [self._compile(each).run for each in planned.launches]
            numbers = [self.number(array.buffer) for array in planned.arrays]
            return jobs.Launcher(functools.partial(_run_script, planned.function, runs, numbers), 0)
        places = [
            launch.Place(self.number(buffer), offset, getattr(buffer, "alignment", 1))
            for buffer, offset in planned.operands
        ]
        return jobs.launcher(planned.work, places)

    def prepare(self, wanted: list[Prepared], buffers: Buffers) -> list[Array]:
        return [each.make(*each.arrays(buffers)) for each in wanted]

    def _with_preparation(self) -> Callable[[Buffers], None]:
        """`run` for a function. Small weights are quicker to compare than to prepare again."""
        wanted, run_prepared = self.prepared, self._run_prepared  # `self` would make a cycle
        weights = dict(enumerate(self.program.call.weights, self.first_weight))
        is_small = all(weight.nbytes <= SMALL_BYTES for weight in weights.values())
        compared = list(weights) if is_small else []
        last: Any = None, ()  # the weights' bytes, and them prepared

        def run(buffers: Buffers) -> None:
            nonlocal last
            content = b""
            for number in compared:
                content += buffers[number].tobytes()
            last_content, prepared = last
            if content != last_content:
                prepared = tuple([each.make(*each.arrays(buffers)) for each in wanted])
                if is_small and sum([each.nbytes for each in prepared]) <= 4 * SMALL_BYTES:
                    last = content, prepared
            run_prepared(buffers + prepared)

        return run

    def keep(self, weights: Buffers, shared: Shared) -> Self:
        bound = super().keep(weights, shared)
        bound.run = self._run_prepared
        return bound

    def run_on(self, stream: int | None, buffers: Buffers) -> None:
        self.run(buffers)

    def notes(self) -> dict[str, str]:
        work, _, notes = self.launches[-1]
        algorithms = (each.notes["algorithm"] for each in self.launches)
        threads = work.blocking.threads
        return notes | {
            "algorithm": "; then ".join(algorithms),
            "threads": f"{threads}, sharing {work.blocking.tasks} tasks",
            "scratch": f"{threads * launch.pitch(work.scratch_bytes)} bytes",
        }


def _repeating(planned: Launch, repeats: Repeats, available: int) -> Launch:
    numbers = [getattr(operand.buffer, "number", None) for operand in planned.operands]
    axes = [(a.size, *({0: a.out, 1: a.x}.get(n, 0) for n in numbers)) for a in repeats]  # type: ignore[arg-type]
    return planned._replace(work=jobs.repeating(planned.work, axes, available))


def _run_all(runs: list[Any], temporaries: list[Temporary], buffers: Buffers) -> None:
    for temporary in temporaries:
        buffers += (np.empty(temporary.shape, temporary.dtype),)
    for run in runs:
        run(buffers)


def _run_batches(run: Callable[[Buffers], None], repeats: Repeats, buffers: Buffers) -> None:
    for index in np.ndindex(*(axis.size for axis in repeats)):
        run((buffers[0][index], buffers[1][index], *buffers[2:]))


def _run_script(
    function: Callable[..., None], runs: list[Any], numbers: list[int], buffers: Buffers
) -> None:
    function(*[functools.partial(run, buffers) for run in runs], *[buffers[n] for n in numbers])
