"""Time random problems beside the fastest peer and the machine's ceilings, and list the worst.

    python -m bench.sweep --seed 1

Each engine runs in a process of its own. Times are kept in a JSON file, so
`--engines layer` times one engine again and `--engines` alone only reports.
"""

import argparse
import itertools
import json
import math
import statistics
from pathlib import Path

import numpy as np

from fastequi.kernels.summation import is_large

from . import engines, figures
from .measure import Times, best_times
from .problems import problems
from .workloads import Workload


def _summary(work: Workload) -> str:
    plain = vars(Workload("", work.x, work.weight))
    changed = [f"{k}={v}" for k, v in vars(work).items() if v != plain[k] and k != "name"]
    return " ".join([work.name, *("x".join(map(str, s)) for s in (work.x, work.weight)), *changed])


def _own(times: Times, engine: str, work: Workload) -> float:
    """Large kernels in double precision have no exact FFT, and count with `exact=False`."""
    has_no_fft = is_large(*work.kernel) and work.dtype in ("float64", "complex128")
    return times["inexact" if has_no_fft and engine == "layer" else engine][work.name]


def _ratios(times: Times, engine: str, works: list[Workload]) -> list[tuple[float, str, Workload]]:
    """(speed over the fastest peer's, that peer, the problem), the worst first."""
    rows = []
    for work in works:
        rivals = [(times.get(peer, {}).get(work.name), peer) for peer in engines.RIVALS[engine]]
        if fastest := min((rival for rival in rivals if rival[0]), default=None):
            rows.append((fastest[0] / _own(times, engine, work), fastest[1], work))
    return sorted(rows, key=lambda row: row[0])


def _overview(times: Times, works: list[Workload]) -> str:
    def row(engine: str) -> list[str]:
        ratios = np.array([ratio for ratio, *_ in _ratios(times, engine, works)])
        mean, share = statistics.geometric_mean(ratios), np.mean(ratios >= 0.95)
        return [
            figures.TITLES[engine],
            str(len(ratios)),
            f"{mean:.2f}",
            f"{share:.1%}",
            f"{ratios[0]:.2f}",
        ]

    head = ["", "Problems with a peer", "Geometric mean", "At 0.95 or more", "Least"]
    return figures.table(head, map(row, engines.OURS))


def _worst(times: Times, engine: str, works: list[Workload], count: int) -> str:
    def row(ratio: float, peer: str, work: Workload) -> list[str]:
        own = _own(times, engine, work)
        share = times.get("ceiling", {}).get(work.name, math.nan) / own
        return [_summary(work), peer, f"{ratio:.2f}", f"{own * 1e6:,.1f}", f"{share:.0%}"]

    head = [f"Worst for {figures.TITLES[engine]}", "Peer", "Ratio", "us", "Share of ceiling"]
    return figures.table(head, itertools.starmap(row, _ratios(times, engine, works)[:count]), 2)


def main() -> None:
    everything = [*engines.OURS, *engines.PEERS, "ceiling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=320)
    parser.add_argument("--rounds", type=int, default=2, help="the best round counts")
    parser.add_argument("--worst", type=int, default=15, help="how many problems to list")
    parser.add_argument("--engines", nargs="*", choices=everything, default=everything)
    parser.add_argument("--write", action="store_true", help="rewrite the docs' figures")
    args = parser.parse_args()

    works = list(itertools.islice(problems(args.seed), args.count))
    path = Path(f"sweep-{args.seed}-{args.count}.json")
    times: Times = json.loads(path.read_text()) if path.exists() else {}
    times |= best_times(args.engines, works, args.rounds)
    path.write_text(json.dumps(times))
    if not times.keys() >= engines.OURS.keys():
        return
    worst = {engine: _worst(times, engine, works, args.worst) for engine in engines.OURS}
    overview = f"Seed {args.seed}, {args.count} problems.\n\n{_overview(times, works)}"
    print(overview, *worst.values(), sep="\n\n")
    if args.write:
        figures.fill_in("docs/speed.md", {"sweep": f"{overview}\n\n{worst['layer']}"})


if __name__ == "__main__":
    main()
