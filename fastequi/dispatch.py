"""Pick the device and the algorithm for a problem."""

import math

from .cpu import direct, stencil
from .problem import Problem
from .schedule import Algorithm, Declined, Proposal, Schedule

CPU_ALGORITHMS: list[Algorithm] = [
    direct.ChannelVectors,
    direct.PixelVectors,
    direct.PlaneColumns,
    direct.InterleavedColumns,
    stencil.InPlaceColumns,
]


def dispatch(problem: Problem, threads: int) -> Schedule:
    if (problem.options.device or "").startswith("cuda"):
        raise RuntimeError(f"device={problem.options.device!r}: this release has no GPU kernels")
    return _cheapest(CPU_ALGORITHMS, problem, threads)


def _cheapest(algorithms: list[Algorithm], problem: Problem, threads: int) -> Schedule:
    proposals: list[Proposal] = []
    for algorithm in algorithms:
        try:
            proposals.append(algorithm(problem, threads))
        except Declined:
            continue
    for proposal in proposals:
        proposal.compile()  # another image size may choose it, and must not wait then
    best, *others = sorted(proposals, key=lambda proposal: proposal.cycles)
    schedule = best.schedule()
    others = [other for other in others if other.cycles < math.inf]
    slower = [f"{other.name} would take {other.cycles / best.cycles:.2f}x" for other in others]
    schedule.reason = "; ".join(slower) or "the only algorithm for this weight and these options"
    return schedule
