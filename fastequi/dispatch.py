"""Pick the device and the algorithm for a problem."""

import dataclasses
import math
from typing import Any

from .cpu.conv import algorithms
from .cuda.driver import FAILURES
from .cuda.work import check_no_stream, named_gpu, on_host
from .interop.arrays import Origin
from .kernels.rules.axes import Axes
from .problem.arrays import dense_strides
from .problem.convolution import Problem
from .program.schedule import Declined, Proposal, Schedule

# What "auto" assumes: a CPU's clock, and copies from pageable memory over PCIe.
_CPU_CLOCK, _TRAVEL_SECONDS, _TRAVEL_BYTES_PER_SECOND = 3.5e9, 60e-6, 8e9


def dispatch(problem: Problem, threads: int, home: int | None = None) -> Schedule:
    """`home` is the GPU that holds x and out, or None for the host."""
    device = problem.options.device
    if device == "auto" and home is None:
        schedule, why = _automatic(problem, threads)
    else:
        gpu = named_gpu(device, home)
        problem = travelled(problem) if (gpu is None) != (home is None) else problem
        schedule = _cheapest(_on_gpu(problem, gpu) if gpu else _on_cpu(problem, threads))
        why = "as asked" if device not in (None, "auto") else "where x is"
    schedule.device_reason = why
    return schedule


def cpu_cycles(problem: Problem, threads: int) -> float:
    """The estimated time of the quickest algorithm. Nothing is compiled."""
    return min(proposal.cycles for proposal in _on_cpu(problem, threads))


def _automatic(problem: Problem, threads: int) -> tuple[Schedule, str]:
    on_cpu = _on_cpu(problem, threads)
    here = min(proposal.cycles for proposal in on_cpu) / _CPU_CLOCK
    size = sum(math.prod(view.shape) * view.dtype.itemsize for view in (problem.x, problem.out))
    travel = _TRAVEL_SECONDS + size / _TRAVEL_BYTES_PER_SECOND
    if here <= travel:
        return _cheapest(on_cpu), "auto: the work would not repay the copies to a GPU"
    from .cuda.costs import CLOCK
    from .cuda.fallback import or_on_cpu

    try:
        on_gpu = _on_gpu(travelled(problem), named_gpu("cuda", None))
        there = travel + min(proposal.cycles for proposal in on_gpu) / CLOCK
        why = f"auto: an estimated {here * 1e3:.2g} ms on the CPU, {there * 1e3:.2g} ms by the GPU"
        if there < here:
            return or_on_cpu(_cheapest(on_gpu), lambda: _cheapest(on_cpu)), why
    except FAILURES as error:
        why = f"auto: there is no usable GPU: {error}"
    return _cheapest(on_cpu), why


def travelled(problem: Problem) -> Problem:
    """The problem for copies of x and out on the other device."""
    x, out = (v._replace(strides=Axes(*dense_strides(v))) for v in (problem.x, problem.out))
    return dataclasses.replace(problem, x=x, out=out)


def _on_gpu(problem: Problem, gpu: Any) -> list[Proposal]:
    from .cuda import gemm, halo

    return [gemm.ImplicitGemm(problem, gpu), halo.HaloTile(problem, gpu)]


def _on_cpu(problem: Problem, threads: int) -> list[Proposal]:
    proposals: list[Proposal] = []
    for algorithm in algorithms.ALGORITHMS:
        try:
            proposals.append(algorithm(problem, threads))
        except Declined:
            continue
    return proposals


def _cheapest(proposals: list[Proposal]) -> Schedule:
    for proposal in proposals:
        proposal.compile()  # another image size may choose it, and must not wait then
    best, *others = sorted(proposals, key=lambda proposal: proposal.cycles)
    schedule = best.schedule()
    others = [other for other in others if other.cycles < math.inf]
    slower = [f"{other.name} would take {other.cycles / best.cycles:.2f}x" for other in others]
    schedule.reason = "; ".join(slower) or "the only algorithm for this weight and these options"
    return schedule


def execute(schedule: Schedule, x: Any, prepared: Any, out: Any, origin: Origin) -> None:
    """`schedule.run` for arrays on any device."""
    if schedule.on_gpu:
        schedule.on_gpu.run(x, prepared, out, origin.stream)
    elif origin.device is None:
        check_no_stream(schedule.problem.options.device, origin)
        schedule.run(x, prepared, out)
    else:
        on_host(origin, lambda x, out: schedule.run(x, prepared, out), x, out)
