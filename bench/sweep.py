"""Time random problems beside the fastest peer and the machine's ceilings, and list the worst.

    python -m bench.sweep --seed 1

Each engine runs in a process of its own. Times are kept in a JSON file, so
`--engines layer` times one engine again and `--engines` alone only reports.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from fastequi.kernels.summation import is_large

from . import ceilings, engines, timing
from .problems import problems
from .workloads import Workload

Times = dict[str, dict[str, float]]
_BUDGET = 0.03  # seconds for each problem, engine and round


def _seconds(engine: str, work: Workload) -> float:
    call, samples = engines.checked_call(engine, work), [math.inf]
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
            times[work.name] = _seconds(engine, work)
            while time.perf_counter() < deadline:  # new threads take a while to find their cores
                times[work.name] = _seconds(engine, work)
        except engines.Unsupported:
            continue
        except Exception as error:
            if engine in engines.OURS:
                raise
            print(f"left out: {engine} on {work.name}: {error!r:.80}")
    return times


def _summary(work: Workload) -> str:
    plain = vars(Workload("", work.x, work.weight))
    changed = [f"{k}={v}" for k, v in vars(work).items() if v != plain[k] and k != "name"]
    return " ".join([work.name, *("x".join(map(str, s)) for s in (work.x, work.weight)), *changed])


def _own(times: Times, engine: str, work: Workload) -> float:
    """Large kernels in double precision have no exact FFT, and count with `exact=False`."""
    has_no_fft = is_large(*work.kernel) and work.dtype in ("float64", "complex128")
    return times["inexact" if has_no_fft and engine == "layer" else engine][work.name]


def report(times: Times, works: list[Workload], worst: int) -> None:
    for engine in (name for name in engines.OURS if name in times):
        rows = []
        for work in works:
            rivals = [
                (times[peer][work.name], peer)
                for peer in engines.RIVALS[engine]
                if work.name in times.get(peer, {})
            ]
            if rivals:
                rows.append((min(rivals)[0] / _own(times, engine, work), min(rivals)[1], work))
        ratios = np.array([row[0] for row in rows])
        print(
            f"\n{engine}: {len(rows)} problems with a peer, geometric mean "
            f"{statistics.geometric_mean(ratios):.2f}x, {np.mean(ratios >= 0.95):.1%} at 0.95x or "
            f"more, least {ratios.min():.2f}x\n{'ratio':>6}{'us':>9}{'ceiling':>8} peer"
        )
        for ratio, peer, work in sorted(rows, key=lambda row: row[0])[:worst]:
            own = _own(times, engine, work)
            share = times.get("ceiling", {}).get(work.name, math.nan) / own
            print(f"{ratio:6.2f}{own * 1e6:9.1f}{share:8.0%} {peer:12}{_summary(work)}")


def main() -> None:
    everything = [*engines.OURS, *engines.PEERS, "ceiling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=320)
    parser.add_argument("--rounds", type=int, default=2, help="the best round counts")
    parser.add_argument("--worst", type=int, default=15, help="how many problems to list")
    parser.add_argument("--engines", nargs="*", choices=everything, default=everything)
    args = parser.parse_args()

    works = list(itertools.islice(problems(args.seed), args.count))
    path = Path(f"sweep-{args.seed}-{args.count}.json")
    times: Times = json.loads(path.read_text()) if path.exists() else {}
    times |= {engine: {} for engine in args.engines}
    for _, engine in itertools.product(range(args.rounds), args.engines):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for name, seconds in process.submit(_time_all, engine, works).result().items():
                times[engine][name] = min(seconds, times[engine].get(name, seconds))
        path.write_text(json.dumps(times))
    report(times, works, args.worst)


if __name__ == "__main__":
    main()
