"""What `device="auto"` runs once it has chosen the GPU for arrays on the host.

The choice is kept for later calls. By then the GPU may be full, or lost to a fork.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ..interop.arrays import on_cpu
from ..problem.arrays import DeviceArray
from ..problem.weights import real_weights
from ..program.schedule import Schedule
from .driver import FAILURES


def or_on_cpu(schedule: Schedule, plan_on_cpu: Callable[[], Schedule]) -> Schedule:
    runner = _Runner(schedule.on_gpu, functools.cache(plan_on_cpu))
    return dataclasses.replace(
        schedule,
        preparation=("auto", schedule.preparation),
        prepare=runner.keep,
        run=runner.run,
        on_gpu=runner,
    )


@dataclasses.dataclass
class _Weights:
    given: tuple[Any, Any]
    packed: Any = None


class _Runner:
    """It has the public methods of `convolution.Runner`."""

    def __init__(self, on_gpu: Any, on_cpu: Callable[[], Schedule]) -> None:
        self._on_gpu, self._on_cpu = on_gpu, on_cpu

    def keep(self, weight: Any, bias: Any) -> _Weights:
        weights = _Weights((weight, bias))
        with contextlib.suppress(*FAILURES):
            self._packed(weights)
        return weights

    def _packed(self, weights: _Weights) -> Any:
        weights.packed = weights.packed or self._on_gpu.keep(*weights.given)
        return weights.packed

    def run(self, x: Any, weights: _Weights, out: Any, stream: int | None = None) -> None:
        try:
            self._on_gpu.run(x, self._packed(weights), out, stream)
        except FAILURES:
            if isinstance(x, DeviceArray):  # which a plan takes too
                raise
            self._run_on_cpu(x, *weights.given, out)

    def run_once(self, x: Any, weight: Any, bias: Any, out: Any, stream: int | None) -> None:
        try:
            self._on_gpu.run_once(x, weight, bias, out, stream)
        except FAILURES:
            self._run_on_cpu(x, on_cpu(weight), on_cpu(bias), out)

    def _run_on_cpu(self, x: Any, weight: Any, bias: Any, out: Any) -> None:
        schedule = self._on_cpu()
        schedule.run(x, schedule.prepare(*real_weights(schedule.problem, weight, bias)), out)
