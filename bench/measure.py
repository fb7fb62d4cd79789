"""Quick timings of many problems, where pytest-benchmark would take too long."""

import itertools
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

from . import ceilings, engines, timing
from .workloads import Workload

Times = dict[str, dict[str, float]]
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


def _time_all(engine: str, works: list[Workload]) -> dict[str, float]:
    timing.keep_freed_memory()
    if engine == "ceiling":
        return {work.name: ceilings.least_seconds(work) for work in works}
    times, deadline = {}, time.perf_counter() + 1
    for work in works:
        try:
            times[work.name] = seconds(engines.checked_call(engine, work))
            while time.perf_counter() < deadline:  # new threads take a while to find their cores
                times[work.name] = seconds(engines.checked_call(engine, work))
        except engines.Unsupported:
            continue
        except Exception as error:
            if engine in engines.OURS:
                raise
            print(f"left out: {engine} on {work.name}: {error!r:.80}")
    return times


def best_times(names: Sequence[str], works: list[Workload], rounds: int = 2) -> Times:
    """The best of several turns for each engine, each turn in a process of its own."""
    times: Times = {engine: {} for engine in names}
    for _, engine in itertools.product(range(rounds), names):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for name, took in process.submit(_time_all, engine, works).result().items():
                times[engine][name] = min(took, times[engine].get(name, took))
    return times
