"""Force each algorithm in turn on a problem, and time them side by side."""

import contextlib
import dataclasses
import functools
import json
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch

import numpy as np

from fastequi.cpu.costs import CLOCK, PRICES, Counts
from fastequi.program.schedule import choose

from . import timing

Call = Callable[[], object]
_HOPELESS = 2  # an algorithm estimated at this many times the least, and slow, is not run
_SUSPECT = 1.05  # a choice that seems so much slower than the best is timed again
_RACE_SECONDS = 0.005  # for each call in a first race


class Feature(NamedTuple):
    """A part of some algorithms. Setting `owner.attribute` to `off` plans without it."""

    is_used: Callable[[Any], bool]  # by a proposal
    owner: Any
    attribute: str
    off: Any


class Subject(Protocol):
    """One problem, and the ways to call it."""

    name: str
    algorithms: list[Any]  # the list that the planner chooses from
    modes: Iterable[str]
    features: Mapping[str, Feature]

    def call(self, mode: str) -> Call:
        """A call that has been planned afresh."""


class Trial(NamedTuple):
    algorithm: str  # its class
    seconds: float
    counts: dict[str, float]  # of the thread that ends last; empty if the time is only estimated


class Outcome(NamedTuple):
    name: str
    trials: dict[str, Trial]
    choices: dict[str, list[str]]  # each mode's trials, from the least estimate up
    without: dict[str, tuple[str, str]]  # for each feature, a trial with it and one without


def race(calls: Mapping[str, Call], seconds: float) -> dict[str, float]:
    """Each call's time, from rounds in shuffled order that spend about `seconds` on each.

    A shared host slows whole rounds, so each round is scaled to the others before the medians.
    """

    def one(call: Call, repeats: int, warms: bool) -> float:
        if warms:  # the last call left the arrays in other caches
            call()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    first = {name: one(call, 1, False) for name, call in calls.items()}
    rounds = np.clip(round(seconds / np.mean(list(first.values()))), 2, round(seconds / 7e-4))
    times = []
    for _ in range(rounds):
        order = random.sample(list(calls), len(calls))
        took = {n: one(calls[n], math.ceil(1e-4 / first[n]), first[n] < 1e-3) for n in order}
        times.append([math.log(took[name]) for name in calls])
    levels = np.median(times - np.median(times, 0), 1, keepdims=True)
    return dict(zip(calls, np.exp(np.median(times - levels, 0)).tolist(), strict=True))


class _Asked(Exception):
    """Carries what the planner passes to an algorithm."""


@contextlib.contextmanager
def _only(subject: Subject, algorithm: Callable[..., Any]) -> Iterator[None]:
    every, subject.algorithms[:] = list(subject.algorithms), [algorithm]
    try:
        yield
    finally:
        subject.algorithms[:] = every


def _proposals(subject: Subject, mode: str) -> list[Any]:
    def ask(*arguments: Any) -> None:
        raise _Asked(*arguments)

    try:
        with _only(subject, ask):
            subject.call(mode)
    except _Asked as asked:
        return [p for p in choose(subject.algorithms, *asked.args).proposals if p.cycles < math.inf]
    return []


def _with_another_block(proposal: Any) -> Any:
    """Noise on its costs makes it choose a block that the prices think a little worse."""
    cost = proposal.cost

    @functools.cache
    def noisy(block: Any) -> Any:
        return cost(block)._replace(cycles=cost(block).cycles * random.lognormvariate(0, 0.12))

    proposal.cost = noisy
    del proposal.blocking
    return proposal


def _counts(proposal: Any) -> dict[str, float]:
    if not hasattr(proposal, "count"):
        return {}
    (block, _, threads, cycles), task = proposal.blocking[:4], Counts(tasks=1)
    proposal.count(task, block)
    rounds = (cycles - PRICES.launches * (threads > 1)) / (
        proposal.cost(block).cycles + PRICES.tasks
    )
    once = Counts() if proposal.problem.reuses_weights else proposal.preparation()
    counts = {
        kind: amount * rounds + getattr(once, kind) / threads
        for kind, amount in dataclasses.asdict(task).items()
    }
    return counts | {"launches": counts["launches"] + (threads > 1)}


def measure(subject: Subject, is_for_fit: bool) -> Outcome:
    """A fit gets other blocks too. A report gets the features, and a second look at suspects."""
    proposals: dict[str, Any] = {}
    calls: dict[str, Call] = {}
    outcome = Outcome(subject.name, {}, {}, {})

    def enter(proposal: Any, mode: str, label: str = "", runs: bool = True) -> str:
        # Modes share a trial where their work hardly differs.
        alike = [n for n, p in proposals.items() if abs(proposal.cycles / p.cycles - 1) < 0.03]
        prefix = f"{proposal.name}{label} for "
        name = next((name for name in alike if name.startswith(prefix)), prefix + mode)
        proposals.setdefault(name, proposal)
        if runs and name not in calls:
            with _only(subject, lambda *_: proposal):
                calls[name] = subject.call(mode)
        return name

    for mode in subject.modes:
        best, *others = found = _proposals(subject, mode)
        most = max(_HOPELESS * best.cycles, 1e-4 * CLOCK)
        outcome.choices[mode] = [enter(p, mode, runs=p.cycles < most) for p in found]
        if not best.problem.reuses_weights:
            continue
        if is_for_fit:
            enter(_with_another_block(_proposals(subject, mode)[0]), mode, ", other block")
        for title, feature in subject.features.items():
            if not is_for_fit and title not in outcome.without and feature.is_used(best):
                with patch.object(feature.owner, feature.attribute, feature.off):
                    rival = enter(_proposals(subject, mode)[0], mode, f", without {title}")
                outcome.without[title] = outcome.choices[mode][0], rival

    times = race(calls, _RACE_SECONDS)
    for patience in () if is_for_fit else (4, 12):
        suspects = set()
        for chosen, *others in outcome.choices.values():
            quicker = [n for n in others if n in calls and times[n] * _SUSPECT < times[chosen]]
            suspects |= {chosen, *quicker} if quicker else set()
        if suspects:
            again = race({name: calls[name] for name in suspects}, patience * _RACE_SECONDS)
            level = np.exp(np.mean([math.log(times[name] / again[name]) for name in again]))
            times |= {name: seconds * level for name, seconds in again.items()}

    pace = np.median([times[name] / proposals[name].cycles for name in calls])
    for name, proposal in proposals.items():
        seconds = times.get(name, max(pace * proposal.cycles, _HOPELESS * min(times.values())))
        counts = _counts(proposal) if name in calls else {}
        outcome.trials[name] = Trial(type(proposal).__name__, seconds, counts)
    return outcome


def outcomes(
    subjects: Iterable[Subject], path: Path, resume: bool, is_for_fit: bool
) -> list[Outcome]:
    """The file holds a line for each problem so far. With `resume`, those are not timed again."""
    timing.keep_freed_memory()
    lines = path.read_text().splitlines() if resume and path.exists() else []
    known = {line[0]: Outcome(*line) for line in map(json.loads, lines)}
    found, deadline = [], 0.0
    with path.open("a" if resume else "w") as file:
        for subject in subjects:
            if subject.name not in known:
                deadline = deadline or time.perf_counter() + 1
                while time.perf_counter() < deadline:  # new threads take a while to find cores
                    measure(subject, is_for_fit)
                known[subject.name] = measure(subject, is_for_fit)
                print(json.dumps(known[subject.name]), file=file, flush=True)
            outcome = known[subject.name]
            found.append(outcome._replace(trials={n: Trial(*t) for n, t in outcome.trials.items()}))
    return found
