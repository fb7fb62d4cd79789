"""Choose an algorithm for a step: each proposes or declines, and the cheapest wins."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol


class Proposal(Protocol):
    name: str

    @property
    def cycles(self) -> float:
        """The estimated time; infinite if it cannot take this size of input."""


class Declined(Exception):
    """Why an algorithm does not take a problem. The reason never depends on image or batch size."""


Algorithm = Callable[..., Proposal]


class Choice(NamedTuple):
    proposals: list[Any]  # the quickest first
    declined: dict[str, str]  # reasons, by the algorithm's name

    @property
    def best(self) -> Any:
        return self.proposals[0]

    def notes(self) -> dict[str, str]:
        """For a printed plan."""
        best, *others = (proposal for proposal in self.proposals if proposal.cycles < math.inf)
        slower = [f"{other.name} would take {other.cycles / best.cycles:.2f}x" for other in others]
        unfit = {p.name: p.unfit for p in self.proposals if p.cycles == math.inf}
        refusals = [f"{name}: {reason}" for name, reason in (unfit | self.declined).items()]
        return {
            "why": "; ".join(slower) or "the only algorithm for this weight and these options",
            "declined": "\n".join(refusals) or "none",
        }


def choose(algorithms: Iterable[Algorithm], *arguments: Any) -> Choice:
    proposals, declined = [], {}
    for algorithm in algorithms:
        try:
            proposals.append(algorithm(*arguments))
        except Declined as reason:
            declined[getattr(algorithm, "name", algorithm.__name__)] = str(reason)
    return Choice(sorted(proposals, key=lambda proposal: proposal.cycles), declined)
