"""Quick timings of many problems, where pytest-benchmark would take too long."""

import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from fastequi.problem.arrays import Array

from .. import sweep
from ..peers import engines
from ..sweep import Problem, Times
from . import timing

Sample = list[tuple[tuple[int, ...], Array]]
_BUDGET = 0.03  # seconds for each problem, engine and round


def seconds(call: Callable[[], object]) -> float:
    """The median time of a call, after a first one."""
    call()
    samples = [math.inf]
    repeats, deadline = 1, time.perf_counter() + _BUDGET
    while time.perf_counter() < deadline or (len(samples) < 4 and min(samples) < _BUDGET):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        samples.append((time.perf_counter() - start) / repeats)
        repeats = math.ceil(2e-4 / samples[-1])
    return statistics.median_low(samples[1:])


def best_in_turns(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Each call's best time in this process. Taking turns spreads the host's noise over all."""
    turns = [list(map(seconds, calls)) for _ in range(rounds)]
    return list(map(min, zip(*turns, strict=True)))


def _sample(result: Any) -> Sample:
    """The shapes of a result's arrays, and the same few values of each whoever computed it."""
    if isinstance(result, tuple | list):
        return [part for array in result if array is not None for part in _sample(array)]
    values = np.asarray(result.detach() if hasattr(result, "detach") else result)
    places = np.random.default_rng(0).integers(values.size, size=256)
    return [(values.shape, values.flat[[0, -1, *places]].astype(complex))]


def _compare(sample: Sample, expected: Sample, tolerance: float) -> None:
    for (shape, values), (wanted_shape, wanted) in zip(sample, expected, strict=True):
        error, scale = np.abs(values - wanted).max(), np.sqrt(np.mean(np.abs(wanted) ** 2))
        if shape != wanted_shape or not error <= tolerance * scale:
            raise AssertionError(f"differs by {error:.1e} in {scale:.1e}: {shape}, {wanted_shape}")


def _time_all(
    suite_name: str, engine: str, problems: list[Problem], samples: dict[str, Sample]
) -> tuple[dict[str, float], dict[str, Sample]]:
    """The engine's times, and `samples` with those of the problems that it is the first to run."""
    timing.keep_freed_memory()
    suite = sweep.load(suite_name)
    if engine == "ceiling" and suite.ceiling:
        return {problem.name: suite.ceiling(problem) for problem in problems}, samples
    times, deadline = {}, 0.0
    for problem in problems:
        try:
            call = suite.call(engine, problem)
            if suite.tolerance:
                sample, key = _sample(call()), problem.name + suite.result(engine)
                _compare(sample, samples.setdefault(key, sample), suite.tolerance(problem))
            times[problem.name] = seconds(call)
            deadline = deadline or time.perf_counter() + 1
            while time.perf_counter() < deadline:  # new threads take a while to find their cores
                times[problem.name] = seconds(call)
        except engines.Unsupported:
            continue
        except Exception as error:
            if engine in suite.rivals:
                error.add_note(f"{engine} on {problem}")
                raise
            print(f"left out: {engine} on {problem.name}: {error!r:.100}")
    return times, samples


def best_times(
    names: Sequence[str], problems: list[Problem], rounds: int = 2, suite: str = "convolution"
) -> Times:
    """The best of several turns for each engine, each turn in a process of its own."""
    times: Times = {engine: {} for engine in names}
    samples: dict[str, Sample] = {}
    for _, engine in itertools.product(range(rounds), names):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            turn, samples = process.submit(_time_all, suite, engine, problems, samples).result()
        for name, took in turn.items():
            times[engine][name] = min(took, times[engine].get(name, took))
    return times
