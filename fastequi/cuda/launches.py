"""What a GPU planner hands back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..program.steps import Operand, Prepared, Step
from .driver import BoundKernel, Gpu


class GpuLaunch(NamedTuple):
    # A function gets the call's `StreamWork` first. Operands come as addresses, or as arrays if
    # they are on the host.
    run: BoundKernel | Callable[..., None]
    operands: tuple[Operand, ...]
    notes: dict[str, str] | None = None  # for a printed plan


@dataclass(frozen=True)
class Packed(Prepared):
    """Prepared on the GPU, by `make(work, address, *sources)`."""

    size: int = field(compare=False)


Planned = Iterable[GpuLaunch | Step]
StepPlanner = Callable[[Step, Gpu], Planned]
