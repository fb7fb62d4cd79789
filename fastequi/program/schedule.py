"""What the dispatcher deals in: algorithms propose, and the cheapest becomes a schedule."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from ..problem.arrays import Array
from ..problem.convolution import Problem


@dataclass(slots=True)
class Schedule:
    """Everything decided for one problem."""

    problem: Problem
    device: str
    algorithm: str
    threads: int
    tasks: int
    scratch_bytes: int  # over all threads
    preparation: Hashable  # equal for schedules that can share prepared weights
    prepare: Callable[[Array, Any], Any]  # of `weights.real_weights`
    run: Callable[[Any, Any, Any], None]  # of x, prepared weights and out
    job: int = 0  # on the CPU, the address of the job that `run` launches
    keep_alive: Any = None
    reason: str = ""
    last_weights: tuple[Any, Any] = None, None  # `conv2d`'s: their bytes, and them prepared
    device_reason: str = ""
    # A `cuda.convolution.Runner`. Then `prepare` takes the caller's weights, not real ones, `run`
    # takes a stream too, and threads, tasks and scratch count threads, blocks and shared memory.
    on_gpu: Any = None
    cycles: float = 0  # on the CPU, the estimated time


class Proposal(Protocol):
    name: str

    @property
    def cycles(self) -> float:
        """The estimated time; infinite if it cannot take this size of input."""

    def compile(self) -> Any:
        """Compile the kernels, which never depend on image or batch size."""

    def schedule(self) -> Schedule: ...


class Declined(Exception):
    """Why an algorithm does not take a problem. The reason never depends on image or batch size."""


Algorithm = Callable[[Problem, int], Proposal]
