"""Plan a "convolution" step: choose its algorithm, and pack its weights for that."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..kernels.rules.structure import PLAIN
from ..problem.convolution import Problem
from ..program.schedule import Choice, choose
from ..program.steps import Operand, Prepared, Step
from . import omitting
from .conv import algorithms
from .costs import PRICES
from .engine.jobs import Launch, Schedule
from .engine.packing import packed_weights


def proposals(problem: Problem, available: int) -> Choice:
    """Nothing is compiled yet."""
    return choose(algorithms.ALGORITHMS, problem, available)


class Convolutions:
    """Some steps, with an algorithm for each. Equal problems are planned once."""

    def __init__(self, steps: list[Step], available: int) -> None:
        self._available, propose = available, functools.cache(proposals)
        self._choices = [(step, propose(step.problem, available)) for step in steps]
        # They run as one launch, but each call of a function packs their weights in one apiece.
        packings = sum(not step.problem.reuses_weights for step in steps)
        self.cycles = PRICES.launches * packings + sum(
            choice.best.cycles - PRICES.launches * (choice.best.blocking.threads > 1)
            for _, choice in self._choices
        )

    def launches(self) -> Iterator[Launch]:
        schedules: dict[Problem, Any] = {}
        for step, choice in self._choices:
            if step.problem not in schedules:
                for proposal in choice.proposals:
                    proposal.compile()  # another image size may choose it, and must not wait then
                schedules[step.problem] = choice.best.schedule()
            schedule, (x, *_, out) = schedules[step.problem], step.operands
            operands = x, _packed(self._available, step, schedule), out
            yield Launch(
                schedule.work, operands, {"algorithm": schedule.algorithm, **choice.notes()}
            )


def _packed(available: int, step: Step, schedule: Schedule) -> Operand:
    if callable(schedule.packing):
        sources = tuple(operand.buffer for operand in step.operands[1:-1])
        return Operand(Prepared(schedule.key, sources, schedule.packing))
    return packed_weights(step, schedule.key, schedule.packing, available)


def convolution(step: Step, available: int) -> Iterator[Launch]:
    steps, structure = [step], step.problem.structure
    if structure and structure.is_binding and PLAIN in structure.kinds:
        # All channels are summed plainly, and then those with a structure again.
        steps.insert(0, step._replace(problem=replace(step.problem, structure=None)))
    if step.problem.options.nan_policy == "omit":
        packed = functools.partial(_packed, available)
        return (omitting.launch(each, available, proposals, packed) for each in steps)
    return Convolutions(steps, available).launches()
